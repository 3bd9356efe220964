// Preloaded, this answers for the CUDA runtime as one idle H100 would, and runs nothing. That is enough for torch's
// own dispatcher and autograd engine to take their CUDA branches on fake tensors.
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaSetDevice(int device) { return 0; }
int cudaGetLastError(void) { return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 81559UL << 20, 0; }

// Inductor makes a few real tensors, as examples for its patterns, and never reads them.
int cudaMalloc(void **memory, size_t size) { return *memory = malloc(size), 0; }
int cudaFree(void *memory) { return free(memory), 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) { return 0; }
int cudaStreamSynchronize(void *stream) { return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    *card = (struct cudaDeviceProp){.major = 9, .multiProcessorCount = 132, .totalGlobalMem = 81559UL << 20};
    card->warpSize = 32, card->maxThreadsPerBlock = 1024, card->maxThreadsPerMultiProcessor = 2048;
    card->regsPerMultiprocessor = 65536, card->sharedMemPerBlockOptin = 232448;
    strcpy(card->name, "NVIDIA H100 80GB HBM3");
    return 0;
}

// From the driver, whose name this library takes.
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = 1, 0; }
