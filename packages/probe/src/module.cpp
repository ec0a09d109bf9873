// The Python bindings.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "probe.hpp"

namespace py = pybind11;
using namespace py::literals;

namespace {

py::dict info() {
    const auto host = probe::host_build();
    py::dict facts("arch"_a = host.arch, "gcc"_a = host.gcc, "cxx_standard"_a = host.cxx_standard,
                   "cxx11_abi"_a = host.cxx11_abi, "glibc"_a = host.glibc, "openmp"_a = host.openmp,
                   "simd"_a = probe::simd_level(), "cuda"_a = py::none(), "cuda_host_gcc"_a = py::none());
    std::vector<std::string> gpu_archs;
#ifdef PROBE_CUDA
    const auto device = probe::device_build();
    facts["cuda"] = device.nvcc;
    facts["cuda_host_gcc"] = device.host_gcc;
    for (const int arch : device.gpu_archs) {
        gpu_archs.push_back(std::to_string(arch / 100) + "." + std::to_string(arch % 100 / 10));
    }
#endif
    facts["gpu_archs"] = gpu_archs;
    return facts;
}

void raise_error(const std::string& message) {
    int unwound = 0;
    probe::throw_through(message, 1, unwound);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
    py::register_exception<probe::Error>(module, "ProbeError", PyExc_RuntimeError);
    module.def("info", &info, "What built this module, from the compilers' own macros.");
    module.def("split_tokens", &probe::split_tokens, "text"_a,
               "The sum of the integers in an ASCII text, and the initials of its other words.");
    module.def("parallel_sum_of_squares", &probe::parallel_sum_of_squares, "count"_a, "threads"_a,
               "The sum of i * i below `count`, and how many threads OpenMP started for it.");
    module.def("catch_error", &probe::catch_error, "message"_a, "depth"_a,
               "Throw through `depth` frames and catch in C++: the message, and the frames unwound.");
    module.def("raise_error", &raise_error, "message"_a, "Throw in C++, and arrive as ProbeError.");
    module.def("simd_axpy", &probe::simd_axpy, "a"_a, "x"_a, "y"_a, "a * x + y with vector intrinsics.");
#ifdef PROBE_CUDA
    module.def("gpu_capability", &probe::gpu_capability, "The compute capability of GPU 0.");
    module.def("cuda_axpy", &probe::cuda_axpy, "a"_a, "x"_a, "y"_a, "a * x + y on GPU 0 in fp32.");
    module.def("cuda_axpy_bf16", &probe::cuda_axpy_bf16, "a"_a, "x"_a, "y"_a, "a * x + y on GPU 0 in bf16.");
#endif
}
