// A kernel that memory.cu loads by itself. With POINTERS it calls through a table. With PART it is one of two objects.
__device__ void store(int* data, int value);

#if PART != 1
__device__ __noinline__ void store(int* data, int value) {
    data[threadIdx.x] = value;  // <- fault
}
#endif

#if PART != 2
__device__ void plus_none(int* data) { store(data, threadIdx.x); }
__device__ void plus_one(int* data) { store(data, threadIdx.x + 1); }

#ifdef POINTERS
__device__ void (*choices[])(int*) = {plus_none, plus_one};
extern "C" __global__ void fill(int which, int* data) { choices[which](data); }
#else
extern "C" __global__ void fill(int which, int* data) { which ? plus_one(data) : plus_none(data); }
#endif
#endif
