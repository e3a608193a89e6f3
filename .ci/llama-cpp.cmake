# Included in llama.cpp's project, to shorten its build. The kernels are in ggml, which stays fully optimised.
set(LLAMA_BUILD_COMMON OFF) # Only llama.cpp's own programs use it.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
