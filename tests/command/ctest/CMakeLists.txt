cmake_minimum_required(VERSION 3.19)
# The CUDA program is built beforehand, since CMake's probe of nvcc alone takes longer than the tests.
project(memcheck LANGUAGES NONE)

set(MEMORYCHECK_TYPE CudaSanitizer)
include(CTest)

add_test(NAME clean COMMAND ${SCENARIOS} ok)
add_test(NAME overflow COMMAND ${SCENARIOS} overflow=3)
add_test(NAME three COMMAND ${SCENARIOS} stale twice leak)
add_test(NAME unchecked COMMAND ${SCENARIOS} idle)
