// Calls one kernel on one thread, with no TVM runtime. Each argument is
// FILE:TYPE_CODE:BITS:D0,D1,... and the last file is written back.
#include <tvm/ffi/c_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

struct Group { void* barrier; int tasks; };

static int launch(int (*task)(int, Group*, void*), void* data, int) {
    Group group{nullptr, 1};
    return task(0, &group, data);
}
static void* allocate(int, int, uint64_t bytes, int, int) { return aligned_alloc(64, bytes + 64); }
static int release(int, int, void* memory) { return free(memory), 0; }
// The one function that a kernel looks up and calls asks for the number of threads.
static int look_up(void** function, int (*)(void**)) { return *function = function, 0; }
static int count_threads(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
    result->type_index = kTVMFFIInt;
    result->v_int64 = 1;
    return 0;
}

extern "C" {
void* __TVMFFIHandleInitOnce = (void*)look_up;
void* __TVMFFIFunctionCall = (void*)count_threads;
void* __TVMBackendParallelLaunch = (void*)launch;
void* __TVMBackendAllocWorkspace = (void*)allocate;
void* __TVMBackendFreeWorkspace = (void*)release;
int __tvm_ffi_main(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);
}

int main(int count, char** texts) {
    std::vector<TVMFFIAny> arguments;
    size_t bytes = 0;
    for (int i = 1; i < count; i++) {
        const char* path = strtok(texts[i], ":");
        auto* tensor = new DLTensor{nullptr, {kDLCPU, 0}, 0, {0, 0, 1}, new int64_t[8], nullptr, 0};
        tensor->dtype.code = atoi(strtok(nullptr, ":"));
        tensor->dtype.bits = atoi(strtok(nullptr, ":"));
        bytes = tensor->dtype.bits / 8;
        while (const char* size = strtok(nullptr, ",")) {
            bytes *= tensor->shape[tensor->ndim++] = atoi(size);
        }
        tensor->data = allocate(0, 0, bytes, 0, 0);
        if (fread(tensor->data, 1, bytes, fopen(path, "rb")) != bytes) return 1;
        arguments.emplace_back();
        arguments.back().type_index = kTVMFFIDLTensorPtr;
        arguments.back().v_ptr = tensor;
    }
    TVMFFIAny result{};
    if (__tvm_ffi_main(nullptr, arguments.data(), arguments.size(), &result)) return 2;
    fwrite(((DLTensor*)arguments.back().v_ptr)->data, 1, bytes, fopen(texts[count - 1], "wb"));
}
