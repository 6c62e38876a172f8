/* A plugin that the statement FAULT spoils. Without one it loads, but fails at every later step. */
#include <regard/plugin.h>
#include <stdio.h>

static int plans = 0;

static RegardStatus refuse(RegardMessage* why, const char* text) {
  snprintf(why->text, why->capacity, "%s", text);
  return REGARD_FAILED;
}

static RegardStatus start(RegardMessage* why) { return refuse(why, "no driver \xff"); }

static RegardStatus probe(void* context, const RegardDevice* device, RegardMessage* why) {
  return refuse(why, "no licence");
}

/* Takes one head, and says how many of its plans are alive. */
static RegardStatus plan(void* context, const RegardRequest* request, RegardPlan* made,
                         RegardMessage* why) {
  static char text[32];
  if (request->tensors->q->shape[2] != 1) return refuse(why, "too many heads");
  snprintf(text, sizeof(text), "%d alive", ++plans);
  made->description = text;
  made->workspace_bytes = 100;
  made->state = &plans;
  if (REGARD_HAS(made, RegardPlan, schedule_bytes)) made->schedule_bytes = sizeof(int);
  return REGARD_OK;
}

static void destroy(void* context, void* state) { --*(int*)state; }

/* Notes the first sequence's length, which a run then reports. */
static RegardStatus prepare(void* context, const RegardPreparation* step, RegardMessage* why) {
  const RegardTensor* offsets = step->request->queries->offsets;
  if (!offsets || step->state != &plans) return refuse(why, "nothing to prepare");
  *(int*)step->schedule = ((const int32_t*)offsets->data)[1];
  return REGARD_OK;
}

static RegardStatus run(void* context, const RegardRun* call, RegardMessage* why) {
  if (!call->workspace || call->state != &plans) return refuse(why, "the plan was lost");
  if (REGARD_HAS(call, RegardRun, schedule) && call->schedule) {
    snprintf(why->text, why->capacity, "prepared for %d", *(const int*)call->schedule);
    return REGARD_FAILED;
  }
  return call->request->scale == 2 ? REGARD_OUT_OF_MEMORY : refuse(why, "overheated");
}

static RegardStatus allocate(void* context, int32_t device, uint64_t bytes, void** memory,
                             RegardMessage* why) {
  return REGARD_OUT_OF_MEMORY;
}

static void release(void* context, int32_t device, void* memory) {}

static RegardStatus copy(void* context, int32_t device, void* stream, void* to, const void* from,
                         uint64_t bytes, RegardMessage* why) {
  return REGARD_FAILED;
}

#ifndef FAULT
#define FAULT (void)0
#endif

static RegardSizes sizes = {.size = sizeof(RegardSizes)};
static RegardBackend first = {.size = sizeof(RegardBackend),
                              .name = "first",
                              .plan = plan,
                              .run = run,
                              .destroy = destroy,
                              .prepare = prepare};
static RegardBackend second = {.size = sizeof(RegardBackend),
                               .name = "second",
                               .head_sizes = &sizes,
                               .probe = probe,
                               .run = run};
static RegardPlatform platform = {.size = sizeof(RegardPlatform),
                                  .name = "absent",
                                  .allocate = allocate,
                                  .release = release,
                                  .upload = copy,
                                  .download = copy};
static RegardPlugin plugin = {REGARD_PLUGIN_HEADER, .name = "faulty",
                              .backends = (const RegardBackend* const[]){&first, &second, NULL},
                              .platforms = (const RegardPlatform* const[]){&platform, NULL}};

const RegardPlugin* regard_plugin(void) {
  FAULT;
  return &plugin;
}
