target_sources(regard PRIVATE accuracy.cpp inputs.cpp measure.cpp tune.cpp workload.cpp)
