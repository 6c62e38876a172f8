target_sources(regard PRIVATE accuracy.cpp inputs.cpp masks.cpp measure.cpp tune.cpp workload.cpp)
