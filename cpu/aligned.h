// Buffers for the operators.
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include <memory>
#include <new>

namespace tensorroll {

constexpr int64_t divided_up(int64_t count, int64_t by) { return (count + by - 1) / by; }

// Zeros, on a cache line. The allocator's own alignment is slow, and leaves gaps.
template <class Item> class Aligned {
public:
    explicit Aligned(int64_t count) : memory_(calloc(count + kLine / sizeof(Item), sizeof(Item)), free) {
        if (!memory_) throw std::bad_alloc();
    }

    Item* data() { return reinterpret_cast<Item*>((uintptr_t(memory_.get()) + kLine - 1) / kLine * kLine); }

private:
    static constexpr uintptr_t kLine = 64;
    std::unique_ptr<void, void (*)(void*)> memory_;
};

}  // namespace tensorroll
