// What the translation units offer each other. Only module.cpp knows about Python.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#define PROBE_QUOTE(...) #__VA_ARGS__
#define PROBE_TEXT(...) PROBE_QUOTE(__VA_ARGS__)
// Expands to the version of whichever GCC compiles the file that uses it.
#if defined(__clang__)
#define PROBE_GCC "clang " __clang_version__
#else
#define PROBE_GCC PROBE_TEXT(__GNUC__) "." PROBE_TEXT(__GNUC_MINOR__) "." PROBE_TEXT(__GNUC_PATCHLEVEL__)
#endif

namespace probe {

using Floats = std::vector<float>;

struct HostBuild {
    const char* arch;
    const char* gcc;
    const char* glibc;
    long cxx_standard;
    int cxx11_abi;
    int openmp;
};

struct DeviceBuild {
    const char* nvcc;
    const char* host_gcc;
    std::vector<int> gpu_archs;  // as __CUDA_ARCH__ counts them: 700 is 7.0
};

struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Counts its own destruction, which shows that unwinding ran a frame's clean-up.
struct Frame {
    int& unwound;
    ~Frame() { ++unwound; }
};

inline void require_same_length(const Floats& x, const Floats& y) {
    if (x.size() != y.size()) throw std::invalid_argument("x and y differ in length");
}

HostBuild host_build();

std::pair<long long, std::string> split_tokens(const std::string& text);
std::pair<long long, int> parallel_sum_of_squares(int count, int threads);
std::pair<std::string, int> catch_error(const std::string& message, int depth);
void throw_through(const std::string& message, int depth, int& unwound);

const char* simd_level();
Floats simd_axpy(float a, const Floats& x, Floats y);

DeviceBuild device_build();
std::pair<int, int> gpu_capability();
Floats cuda_axpy(float a, const Floats& x, const Floats& y);
Floats cuda_axpy_bf16(float a, const Floats& x, const Floats& y);

}  // namespace probe
