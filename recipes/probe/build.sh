source "$RECIPE_DIR/environment.sh"

defines=(
    "-DPROBE_PYTHON_INCLUDE=$PREFIX/include/python$KILN_PYTHON_VERSION"
    "-DPROBE_EXT_SUFFIX=.cpython-${KILN_PYTHON_VERSION/./}-$KILN_TRIPLE.so"
)
if [[ -n ${KILN_EMULATOR:-} ]]; then
    defines+=(-DCMAKE_SYSTEM_NAME=Linux "-DCMAKE_SYSTEM_PROCESSOR=$KILN_ARCH")
    export _PYTHON_HOST_PLATFORM=linux-$KILN_ARCH
fi
if [[ -n ${CUDA_HOME:-} ]]; then
    defines+=(
        -DPROBE_CUDA=ON
        "-DCMAKE_CUDA_COMPILER=$CUDA_HOME/bin/nvcc"
        "-DCMAKE_CUDA_HOST_COMPILER=$CXX"
        "-DCMAKE_CUDA_ARCHITECTURES=${TORCH_CUDA_ARCH_LIST//./}"
    )
fi

# The linker strips it. CMake would look for the machine's strip.
"$BUILD_PREFIX/bin/python" -m build --wheel --no-isolation -Cbuild-dir=build -Cinstall.strip=false "${defines[@]/#-D/-Ccmake.define.}"
install_wheel dist/*.whl
