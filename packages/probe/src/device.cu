// a * x + y on GPU 0, in fp32 and in bf16.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <memory>

#include "probe.hpp"

namespace probe {

// The element type is part of a kernel's symbol, which is how the audit tells a bf16 kernel.
template <typename T>
__global__ void axpy_kernel(float a, const float* x, float* y, std::size_t count);

template <>
__global__ void axpy_kernel<float>(float a, const float* x, float* y, std::size_t count) {
    const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < count) y[i] = fmaf(a, x[i], y[i]);
}

template <>
__global__ void axpy_kernel<__nv_bfloat16>(float a, const float* x, float* y, std::size_t count) {
#if __CUDA_ARCH__ >= 800
    const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (i < count) {
        y[i] = __bfloat162float(__hfma(__float2bfloat16(a), __float2bfloat16(x[i]), __float2bfloat16(y[i])));
    }
#endif
}

namespace {

constexpr unsigned kThreads = 128;

void check(cudaError_t status) {
    if (status != cudaSuccess) throw Error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct DeviceFree {
    void operator()(float* memory) const { cudaFree(memory); }
};

std::unique_ptr<float, DeviceFree> upload(const Floats& values) {
    float* memory = nullptr;
    check(cudaMalloc(&memory, values.size() * sizeof(float)));
    std::unique_ptr<float, DeviceFree> owned(memory);
    check(cudaMemcpy(memory, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
    return owned;
}

template <typename T>
Floats launch(float a, const Floats& x, Floats y) {
    require_same_length(x, y);
    if (x.empty()) return y;
    const auto device_x = upload(x);
    const auto device_y = upload(y);
    const auto blocks = static_cast<unsigned>((x.size() + kThreads - 1) / kThreads);
    axpy_kernel<T><<<blocks, kThreads>>>(a, device_x.get(), device_y.get(), x.size());
    check(cudaGetLastError());
    check(cudaMemcpy(y.data(), device_y.get(), y.size() * sizeof(float), cudaMemcpyDeviceToHost));
    return y;
}

}  // namespace

DeviceBuild device_build() {
    const char* nvcc = PROBE_TEXT(__CUDACC_VER_MAJOR__) "." PROBE_TEXT(__CUDACC_VER_MINOR__) "." PROBE_TEXT(
        __CUDACC_VER_BUILD__);
    return {nvcc, PROBE_GCC, {__CUDA_ARCH_LIST__}};
}

std::pair<int, int> gpu_capability() {
    int major = 0, minor = 0;
    check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, 0));
    return {major, minor};
}

Floats cuda_axpy(float a, const Floats& x, const Floats& y) { return launch<float>(a, x, y); }

Floats cuda_axpy_bf16(float a, const Floats& x, const Floats& y) {
    // The driver may give a new GPU the PTX of an old architecture, where this kernel is empty.
    cudaFuncAttributes loaded{};
    check(cudaFuncGetAttributes(&loaded, axpy_kernel<__nv_bfloat16>));
    if (loaded.ptxVersion < 80) {
        throw Error("bf16 needs code for sm_80 or later; this GPU loaded sm_" + std::to_string(loaded.ptxVersion));
    }
    return launch<__nv_bfloat16>(a, x, y);
}

}  // namespace probe
