/* Loads and stores of global and local memory, and the check of overlapped launches.

   A load or store has the size of an element in p[0] (1, 2 or 4; a 64-bit element is two) and its offset in p[1].
   p[2] is whether it is ordered: volatile, relaxed, acquire or release. */

static const Allocation *find_allocation(Warp *w, u64 at, u64 size) {
    const Launch *launch = w->block->launch;
    for (const Allocation *each = launch->allocations; each < launch->allocations + launch->allocation_count; each++)
        if (at >> 40 == each->base >> 40) {
            if (at - each->base + size <= each->size) return each;
            fail(w, "ILLEGAL_ADDRESS", "%llu bytes at %#llx are outside their allocation of %llu bytes",
                 size, at, each->size);
        }
    fail(w, "ILLEGAL_ADDRESS", "%#llx is in no allocation that the kernel was given", at);
}

INLINE void require_aligned(Warp *w, u64 at, int size) {
    if (RARELY(at & (size - 1)))
        fail(w, "MISALIGNED_ADDRESS", "%d does not divide the address %#llx", size, at);
}

/* Until it has waited for the launch that it overlaps, a kernel may only read what no kernel ever writes. */
static const Allocation *open_allocation(Warp *w, u64 at, int size, int kind) {
    const Allocation *found = find_allocation(w, at, size);
    if (w->early && (kind == WRITE || found->usage->written))
        fail(w, "LAUNCH_FAILED", "a program used memory before the launch that it overlaps ended: it %s",
             kind == WRITE ? "wrote" : "read an allocation that kernels write");
    if (kind == WRITE && found->usage->read_early)
        fail(w, "LAUNCH_FAILED",
             "this writes an allocation that a kernel has read before the launch that it overlaps ended");
    if (w->early && !found->usage->read_early) found->usage->read_early = true;
    if (kind == WRITE && !found->usage->written) found->usage->written = true;
    return found;
}

static const Allocation NO_ALLOCATION;

/* `last` is the allocation of the lane before. */
INLINE u8 *global_bytes(Warp *w, const Allocation **last, u64 at, int size, int kind) {
    u64 offset = at - (*last)->base;
    if (RARELY(offset >= (*last)->size || offset + size > (*last)->size)) *last = open_allocation(w, at, size, kind);
    return (*last)->data + (at - (*last)->base);
}

INLINE void watch_global_read(Warp *w, const Allocation *allocation, u64 at, int size) {
    Cell *cell = allocation->usage->written ? global_cell(w->block, at) : NULL;
    if (cell) track_read(w, cell, at, size);
}

/* Tells the other workers that what they wait for may have happened. */
static void publish(Block *b) {
    if (b->has_stored) SHARED_ADD(b->launch->progress, 1);
    b->has_stored = false;
}

enum { MAX_POLLS = 200 };

/* A warp has looked at a place where another may signal. If it keeps seeing the same, and so does every program that
   is running, then only one that has not started could end the wait. */
static void poll(Warp *w, u64 seen) {
    Block *b = w->block;
    Launch *launch = b->launch;
    publish(b);
    s64 progress = SHARED_GET(launch->progress);
    u64 *last = &b->polled[(w->op->line + w->id) % 8];
    w->yielded = true;
    b->polls = progress == b->progress_seen ? b->polls + (*last == seen) : 0;
    b->progress_seen = progress, *last = seen;
    if (b->polls < MAX_POLLS * b->warp_count) return;
    SHARED_SET(launch->stuck_at[b->worker], progress);
    bool all_stuck = true;
    for (int i = 0; i < MAX_WORKERS; i++) {
        s64 stuck_at = SHARED_GET(launch->stuck_at[i]);
        all_stuck &= !stuck_at || stuck_at == progress;
    }
    if (SHARED_GET(launch->failed) || (all_stuck && progress == SHARED_GET(launch->progress)))
        fail(w, "LAUNCH_TIMEOUT", "a program waits for one that has not started");
    b->executed = 0;
    sched_yield();
}

INLINE void scatter(Warp *w, const s32 *o, int l, const u8 *from, int size, int count) {
    for (int i = 0; i < count; i++) {
        u32 word = 0;
        memcpy(&word, from + i * size, size);
        R(i)[l] = word;
    }
}

INLINE void gather(u8 *to, Warp *w, const s32 *o, int l, int size, int count) {
    for (int i = 0; i < count; i++) memcpy(to + i * size, &R(i)[l], size);
}

/* Calls `function` with constant sizes where they are common. */
#define BY_SHAPE(function, count)                                            \
    if (op->p[0] == 4 && (count) == 4) function(w, op, o, lanes, 4, 4);      \
    else if (op->p[0] == 4 && (count) == 1) function(w, op, o, lanes, 4, 1); \
    else if (op->p[0] == 4) function(w, op, o, lanes, 4, count);             \
    else if (op->p[0] == 2) function(w, op, o, lanes, 2, count);             \
    else function(w, op, o, lanes, 1, count)

INLINE void load_global(Warp *w, const Op *op, const s32 *o, u32 lanes, int size, int count) {
    const Allocation *last = &NO_ALLOCATION;
    const int total = size * count;
    u64 seen = 0;
    ACTIVE_LANES {
        u64 at = R64(count) + op->p[1];
        require_aligned(w, at, total);
        scatter(w, o, l, global_bytes(w, &last, at, total, READ), size, count);
        if (op->p[2]) seen = seen * 31 + at + R(0)[l];
        else
            for (int done = 0; done < total; done += 16) watch_global_read(w, last, at + done, MIN(total, 16));
    }
    w->block->loaded += total * __builtin_popcount(lanes);
    if (op->p[2]) __atomic_thread_fence(__ATOMIC_SEQ_CST), poll(w, seen);
}

INLINE void store_global(Warp *w, const Op *op, const s32 *o, u32 lanes, int size, int count) {
    const Allocation *last = &NO_ALLOCATION;
    const int total = size * count;
    if (op->p[2]) __atomic_thread_fence(__ATOMIC_SEQ_CST);
    ACTIVE_LANES {
        u64 at = R64(0) + op->p[1];
        require_aligned(w, at, total);
        u8 *to = global_bytes(w, &last, at, total, WRITE), new[32];
        gather(new, w, o + 2, l, size, count);
        for (int done = 0; done < total && !op->p[2]; done += 16) {
            Cell *cell = global_cell(w->block, at + done);
            if (cell) track_write(w, cell, at + done, MIN(total, 16), to + done, new + done, false);
        }
        memcpy(to, new, total);
    }
    w->block->stored += total * __builtin_popcount(lanes), w->block->has_stored = true;
}

OP(load_global) { BY_SHAPE(load_global, op->outputs); }
OP(store_global) { BY_SHAPE(store_global, op->inputs - 2); }

/* Takes an address and a size. p[0] must divide both. */
OP(prefetch) {
    ACTIVE_LANES {
        u64 at = R64(0) + op->p[1];
        require_aligned(w, at, op->p[0]);
        if (R(2)[l] % op->p[0]) fail(w, "MISALIGNED_ADDRESS", "%d does not divide the size %u", op->p[0], R(2)[l]);
        find_allocation(w, at, R(2)[l]);
    }
}

OP(wait_for_launch) {
    if (!SHARED_GET(w->block->launch->has_waited)) SHARED_SET(w->block->launch->has_waited, 1);
    w->early = false;
}

OP(fence) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static u8 *local_bytes(Warp *w, int l, u32 at, int size) {
    s64 room = w->block->launch->local_bytes;
    require_aligned(w, at, size);
    if ((s64)at + size > room) fail(w, "ILLEGAL_ADDRESS", "%u is outside the %d bytes of local memory", at, (int)room);
    return w->local + l * room + at;
}

OP(load_local) {
    int size = op->p[0], count = op->outputs;
    ACTIVE_LANES scatter(w, o, l, local_bytes(w, l, R(count)[l] + op->p[1], size * count), size, count);
}

OP(store_local) {
    int size = op->p[0], count = op->inputs - 1;
    ACTIVE_LANES gather(local_bytes(w, l, R(0)[l] + op->p[1], size * count), w, o + 1, l, size, count);
}
