// Stands in for torch/extension.h, without the C++ frontend: torch::nn, torch::optim and the rest.
// Few ops use that, and it is two fifths of the header's cost. light_headers.py falls back on the whole header.
#pragma once

#include <torch/csrc/utils/pybind.h>
#include <torch/types.h>
#include <torch/version.h>

#include <condition_variable>
#include <fstream>
#include <iostream>
#include <thread>
