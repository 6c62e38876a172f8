"""The benchmark in bench/, on the CPU. Times are checked for sense, never for speed."""
