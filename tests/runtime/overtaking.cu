// Frees that are not ordered after work which may, or may not, have used their buffer. That work has ended by then.
#include <thread>

#include "scenario.h"

__global__ void store_if(int* data, const int* wanted) {
    if (*wanted) *data = 1;  // <- store_if
}

__global__ void store_when(int* data, bool wanted) {
    if (wanted) *data = 1;  // <- store_when
}

__global__ void through(int* const* table) {
    *table[blockIdx.x] = 1;  // <- through
}

struct Streams {
    cudaStream_t owner = new_stream(), user = new_stream();
    int* data = allocate();

    int* allocate() {
        int* block = nullptr;
        CHECK(cudaMallocAsync(&block, sizeof(int), owner));
        CHECK(cudaStreamSynchronize(owner));
        return block;
    }

    template <class Body>
    cudaGraphExec_t graph(Body body) {
        cudaGraph_t captured;
        cudaGraphExec_t executable;
        CHECK(cudaStreamBeginCapture(user, cudaStreamCaptureModeGlobal));
        body();
        CHECK(cudaStreamEndCapture(user, &captured));
        CHECK(cudaGraphInstantiate(&executable, captured));
        return executable;
    }

    void replay_and_wait(cudaGraphExec_t executable, int times) {
        for (int i = 0; i < times; ++i) {
            CHECK(cudaGraphLaunch(executable, user));
            CHECK(cudaStreamSynchronize(user));
        }
    }

    void free_later() {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        CHECK(cudaFreeAsync(data, owner));
    }
};

template <class T>
static void set(T* place, T value) {
    CHECK(cudaMemcpy(place, &value, sizeof value, cudaMemcpyHostToDevice));
    CHECK(cudaStreamSynchronize(0));
}

SCENARIO(only_an_earlier_launch_used_it) {
    Streams streams;
    store_when<<<1, 1, 0, streams.user>>>(streams.data, bug);
    store_when<<<1, 1, 0, streams.user>>>(streams.data, false);
    streams.free_later();
}

SCENARIO(given_to_one_launch_and_loaded_by_another) {
    Streams streams;
    int** table = device_array(1, bug ? streams.data : streams.allocate());
    through<<<1, 1, 0, streams.user>>>(table);
    store_when<<<1, 1, 0, streams.user>>>(streams.data, false);
    streams.free_later();
}

SCENARIO(the_owner_loaded_it_afterwards) {
    Streams streams;
    int **table = device_array(1, streams.data), **other = device_array(1, streams.allocate());
    through<<<1, 1, 0, streams.user>>>(bug ? table : other);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    through<<<1, 1, 0, streams.owner>>>(table);
    streams.free_later();
}

SCENARIO(its_stream_is_destroyed) {
    Streams streams;
    through<<<1, 1, 0, streams.user>>>(device_array(1, bug ? streams.data : streams.allocate()));
    CHECK(cudaStreamDestroy(streams.user));
    streams.free_later();
}

// The earlier launches prove the load of the flag, and nothing about the store.
SCENARIO(use_depends_on_data) {
    Streams streams;
    int* wanted = device_array(1, 1);
    for (int round = 0; round < 4; ++round) {
        store_if<<<1, 1, 0, streams.user>>>(streams.data, wanted);
        CHECK(cudaStreamSynchronize(streams.user));
    }
    set(wanted, int(bug));
    store_if<<<1, 1, 0, streams.user>>>(streams.data, wanted);
    streams.free_later();
}

SCENARIO(node_may_not_use_its_argument) {
    Streams streams;
    int* wanted = device_array(1, 1);
    const auto executable = streams.graph([&] {
        store_when<<<1, 1, 0, streams.user>>>(streams.data, false);
        store_if<<<1, 1, 0, streams.user>>>(streams.data, wanted);
    });
    streams.replay_and_wait(executable, 1);
    set(wanted, int(bug));
    CHECK(cudaGraphLaunch(executable, streams.user));
    streams.free_later();
}

SCENARIO(node_was_proved) {
    Streams streams;
    const auto executable = streams.graph([&] { store_when<<<1, 1, 0, streams.user>>>(streams.data, bug); });
    streams.replay_and_wait(executable, 5);
    CHECK(cudaGraphLaunch(executable, streams.user));
    streams.free_later();
}

// The earlier replay used the buffer either way, and was waited for.
SCENARIO(node_loaded_the_pointer) {
    Streams streams;
    int** table = device_array(1, streams.data);
    const auto executable = streams.graph([&] { through<<<1, 1, 0, streams.user>>>(table); });
    streams.replay_and_wait(executable, 2);
    if (!bug) set(table, streams.allocate());
    CHECK(cudaGraphLaunch(executable, streams.user));
    streams.free_later();
}

// The driver runs a graph's replays in turn, so a free after the last comes after them all.
SCENARIO(replays_in_two_streams) {
    Streams streams;
    const auto executable = streams.graph([&] { store_when<<<1, 1, 0, streams.user>>>(streams.data, true); });
    CHECK(cudaGraphLaunch(executable, bug ? streams.owner : streams.user));
    CHECK(cudaGraphLaunch(executable, bug ? streams.user : streams.owner));
    streams.free_later();
}

// Every free here is a mistake. It prints how many.
SCENARIO(thousands_of_objects) {
    Streams streams;
    std::vector<int*> blocks(6000);
    for (int*& block : blocks) block = streams.allocate();
    int** table = device_array<int*>(blocks.size(), nullptr);
    CHECK(cudaMemcpy(table, blocks.data(), blocks.size() * sizeof(int*), cudaMemcpyHostToDevice));
    CHECK(cudaStreamSynchronize(0));
    through<<<blocks.size(), 1, 0, streams.user>>>(table);
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    for (int* block : blocks) CHECK(cudaFreeAsync(block, streams.owner));
    std::printf("%zu\n", blocks.size());
}

// The kernel runs before anything shows that a free could overtake it.
SCENARIO(launch_before_the_second_stream) {
    int* data = device_array(1, 0);
    through<<<1, 1>>>(device_array(1, data));
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (!bug) CHECK(cudaDeviceSynchronize());
    CHECK(cudaFreeAsync(data, new_stream()));
}

// Too many launches that leave the buffer alone come after the one that used it.
SCENARIO(use_is_crowded_out) {
    Streams streams;
    int *yes = device_array(1, 1), *no = device_array(1, 0);
    for (int round = 0; round < 20; ++round) store_if<<<1, 1, 0, streams.user>>>(streams.data, round == 0 ? yes : no);
    if (!bug) CHECK(cudaStreamSynchronize(streams.user));
    streams.free_later();
}

// The same for an argument, whose uses are not noted while the program has one stream.
SCENARIO(argument_before_the_second_stream) {
    int* data = device_array(1, 0);
    store_when<<<1, 1>>>(data, true);
    if (!bug) CHECK(cudaDeviceSynchronize());
    CHECK(cudaFreeAsync(data, new_stream()));
}

// The launch that loaded the pointer is too far back in its stream to be remembered.
SCENARIO(loader_is_crowded_out) {
    Streams streams;
    int **table = device_array(1, streams.data), **other = device_array(1, streams.allocate());
    for (int round = 0; round < 70000; ++round) through<<<1, 1, 0, streams.user>>>(round == 0 ? table : other);
    if (!bug) CHECK(cudaStreamSynchronize(streams.user));
    streams.free_later();
}
