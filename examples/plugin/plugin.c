/* What the plugin offers: a backend for the CPU, and a platform with two of its own. */
#include <regard/plugin.h>

#include "attention.h"
#include "device.h"

#define ENCODERS (REGARD_BIT(REGARD_ENCODER) | REGARD_BIT(REGARD_ENCODER_ONLY))
#define ALL_TYPES (ENCODERS | REGARD_BIT(REGARD_DECODER) | REGARD_BIT(REGARD_ENCODER_DECODER))
#define DTYPES (REGARD_BIT(REGARD_FLOAT32) | REGARD_BIT(REGARD_FLOAT16))
#define FEATURES                                                                    \
  (REGARD_BIT(REGARD_FEATURE_CAUSAL_OVERRIDE) | REGARD_BIT(REGARD_FEATURE_WINDOW) | \
   REGARD_BIT(REGARD_FEATURE_PADDING) | REGARD_BIT(REGARD_FEATURE_LSE))

static RegardStatus plan(void* context, const RegardRequest* request, RegardPlan* made,
                         RegardMessage* why) {
  made->description = "a row at a time, in float64";
  return REGARD_OK;
}

/* The context is the shift from the backend's addresses to the host's. */
static RegardStatus run(void* context, const RegardRun* call, RegardMessage* why) {
  attend(call, (uintptr_t)context);
  return REGARD_OK;
}

static const RegardSizes kHeadSizes = {.size = sizeof(RegardSizes), .most = kLargestHead};
static const RegardSizes kBlockSizes = {.size = sizeof(RegardSizes), .step = 16};

static const RegardBackend kOnCpu = {
    .size = sizeof(RegardBackend),
    .name = "example_cpu",
    .attn_types = ALL_TYPES,
    .dtypes = DTYPES,
    .features = FEATURES,
    .head_sizes = &kHeadSizes,
    .block_sizes = &kBlockSizes,
    .plan = plan,
    .run = run,
};

static const RegardBackend kGeneral = {
    .size = sizeof(RegardBackend),
    .name = "example_general",
    .device = "example",
    .context = (void*)EXAMPLE_SHIFT,
    .attn_types = ALL_TYPES,
    .dtypes = DTYPES,
    .features = FEATURES,
    .head_sizes = &kHeadSizes,
    .block_sizes = &kBlockSizes,
    .plan = plan,
    .run = run,
};

/* A real one would have a kernel of its own. It declares no feature, so it is given none. */
static const RegardBackend kVision = {
    .size = sizeof(RegardBackend),
    .name = "example_vision",
    .device = "example",
    .context = (void*)EXAMPLE_SHIFT,
    .attn_types = ENCODERS,
    .dtypes = DTYPES,
    .head_sizes = &kHeadSizes,
    .run = run,
};

static const RegardPlugin kPlugin = {
    REGARD_PLUGIN_HEADER,
    .name = "example",
    .version = "1.0",
    .backends = (const RegardBackend* const[]){&kOnCpu, &kGeneral, &kVision, NULL},
    .platforms = (const RegardPlatform* const[]){&kExamplePlatform, NULL},
};

const RegardPlugin* regard_plugin(void) { return &kPlugin; }
