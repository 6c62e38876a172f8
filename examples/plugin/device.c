#include "device.h"

#include <stdlib.h>
#include <string.h>

enum { kAlignment = 64, kDLExtDev = 12 };

static void* on_host(const void* address) { return (void*)((uintptr_t)address + EXAMPLE_SHIFT); }

static RegardStatus allocate(void* context, int32_t device, uint64_t bytes, void** memory,
                             RegardMessage* why) {
  void* block = aligned_alloc(kAlignment, (bytes + kAlignment - 1) / kAlignment * kAlignment);
  if (!block) return REGARD_OUT_OF_MEMORY;
  *memory = (void*)((uintptr_t)block - EXAMPLE_SHIFT);
  return REGARD_OK;
}

static void release(void* context, int32_t device, void* memory) { free(on_host(memory)); }

static RegardStatus upload(void* context, int32_t device, void* stream, void* to, const void* from,
                           uint64_t bytes, RegardMessage* why) {
  memcpy(on_host(to), from, bytes);
  return REGARD_OK;
}

static RegardStatus download(void* context, int32_t device, void* stream, void* to,
                             const void* from, uint64_t bytes, RegardMessage* why) {
  memcpy(to, on_host(from), bytes);
  return REGARD_OK;
}

static const RegardDevice kDevice = {
    .size = sizeof(RegardDevice), .cores = 1, .product = "Example accelerator"};

const RegardPlatform kExamplePlatform = {
    .size = sizeof(RegardPlatform),
    .name = "example",
    .devices = (const RegardDevice* const[]){&kDevice, NULL},
    .dlpack_type = kDLExtDev,
    .order = (const char* const[]){"example_general", "example_vision", NULL},
    .vision_order = (const char* const[]){"example_vision", "example_general", NULL},
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .download = download,
};
