/* Attention in plain C, a row at a time. */
#ifndef EXAMPLE_ATTENTION_H
#define EXAMPLE_ATTENTION_H

#include <regard/plugin.h>

enum { kLargestHead = 256 };

/* `shift` is added to each address before it is read: device.h says why. */
void attend(const RegardRun* run, uintptr_t shift);

#endif
