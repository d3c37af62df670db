// Runs a whole model inside one parallel launch of TVM's, and hands out its kernels' loops itself.
//
// TVM's launch passes a dozen cache lines between cores, and waits in system calls, which costs as
// much as a small kernel. Here a worker watches one line. The threads are still TVM's own, so its
// settings hold. No header is included, since this is compiled with every library.

using Number = __INT32_TYPE__;
struct Group { void* barrier; Number size; };  // TVMParallelGroupEnv
struct Name { const char* text; __SIZE_TYPE__ length; };  // TVMFFIByteArray
using Loop = int (*)(int share, Group*, void* data);
using Launch = int (*)(Loop, void* data, int shares);

extern "C" {
int sched_yield();
int TVMFFIFunctionGetGlobal(const Name*, void** function);
int TVMFFIFunctionCall(void* function, void* arguments, Number count, void* result);
int TVMFFIObjectDecRef(void*);
void TVMFFIErrorMoveFromRaised(void** error);
void TVMFFIErrorSetRaised(void* error);
int TVMBackendParallelLaunch(Loop, void* data, int shares);
}

namespace {

constexpr int kMostThreads = 128;  // More than that use TVM's own launch.
constexpr int kSpins = 128;  // A few microseconds. After that, others may have the core.

enum State { kIdle, kOffered, kTaken, kDismissed };

struct alignas(128) Seat {  // A worker's cache line, and the neighbour that is fetched with it.
    int state;
    Loop loop;
    void* data;
    void* error;

    int peek() { return __atomic_load_n(&state, __ATOMIC_ACQUIRE); }
    void set(int next) { __atomic_store_n(&state, next, __ATOMIC_RELEASE); }
    bool take(int next) {
        int offered = kOffered;
        return __atomic_compare_exchange_n(
            &state, &offered, next, false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
    }
};

struct Team {
    void *function, *arguments, *result;  // The call of the model.
    Number count;
    Team** caller;  // The `current` of the thread that made the call.
    Seat* seats;
    int size = 0;  // It stays 0 if the call was not made in the team.
    int status = 0;
};

thread_local Team* current;

void relax(int& spins) {
    if (spins >= kSpins) return void(sched_yield());
    spins++;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void run_share(Seat& seat, int share, int shares) {
    Group group{nullptr, shares};
    if (seat.loop(share, &group, seat.data)) TVMFFIErrorMoveFromRaised(&seat.error);
}

int launch(Loop loop, void* data, int shares) {
    Team* team = current;
    if (!team) return TVMBackendParallelLaunch(loop, data, shares);
    for (int i = team->size - 1; i >= 0; i--) {
        Seat& seat = team->seats[i];
        seat.loop = loop, seat.data = data, seat.error = nullptr;
        seat.set(kOffered);
    }
    int status = 0;
    for (int i = 0; i < team->size; i++) {
        Seat& seat = team->seats[i];
        // The first share is this thread's, and so is that of a worker that is asleep or held up.
        if (!i || (seat.peek() == kOffered && seat.take(kIdle))) run_share(seat, i, team->size);
        for (int spins = 0; seat.peek() == kTaken;) relax(spins);
        if (seat.error) {
            TVMFFIErrorSetRaised(seat.error);
            TVMFFIObjectDecRef(seat.error);
            status = -1;
        }
    }
    return status;
}

void work(Seat& seat, int share, int shares) {
    for (int spins = 0, state; (state = seat.peek()) != kDismissed; relax(spins)) {
        if (state == kOffered && seat.take(kTaken)) {
            run_share(seat, share, shares);
            seat.set(kIdle);
            spins = 0;
        }
    }
}

int join_team(int share, Group* group, void* data) {
    Team& team = *static_cast<Team*>(data);
    if (group->size > kMostThreads) return 0;
    if (share) return work(team.seats[share], share, group->size), 0;
    if (team.caller == &current) {  // TVM can be told to leave the calling thread out.
        team.size = group->size;
        current = &team;
        team.status = TVMFFIFunctionCall(team.function, team.arguments, team.count, team.result);
        current = nullptr;
    }
    for (int i = 1; i < group->size; i++) team.seats[i].set(kDismissed);
    return 0;
}

void* find_invoke() {
    static const char text[] = "vm.builtin.invoke_closure";
    Name name{text, sizeof text - 1};
    void* function = nullptr;
    return TVMFFIFunctionGetGlobal(&name, &function), function;
}

}  // namespace

// Kernels launch their loops through this pointer. It is hidden, or TVM would set it on loading.
extern "C" {
__attribute__((visibility("hidden"))) Launch __TVMBackendParallelLaunch = launch;
}

// Takes the VM, one of its functions, and that function's arguments.
extern "C" int __tvm_ffi_calib_run_in_team(void*, void* arguments, Number count, void* result) {
    static void* const invoke = find_invoke();
    Seat seats[kMostThreads];
    for (Seat& seat : seats) seat.state = kIdle;
    Team team{invoke, arguments, result, count, &current, seats};
    if (int status = TVMBackendParallelLaunch(join_team, &team, 0)) return status;
    return team.size ? team.status : TVMFFIFunctionCall(invoke, arguments, count, result);
}
