// For a function that both the host and a GPU run.
#pragma once

#ifdef __CUDACC__
#define REGARD_ANYWHERE __host__ __device__
#else
#define REGARD_ANYWHERE
#endif
