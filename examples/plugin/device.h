/* A platform with a pretend accelerator. */
#ifndef EXAMPLE_DEVICE_H
#define EXAMPLE_DEVICE_H

#include <regard/plugin.h>

/* Its memory is the host's, under addresses that are this much lower. As with a real device, the
 * host would fault if it read through one. */
#define EXAMPLE_SHIFT ((uintptr_t)1 << 62)

extern const RegardPlatform kExamplePlatform;

#endif
