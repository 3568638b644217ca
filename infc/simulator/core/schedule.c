/* Runs programs. Each warp runs alone until it reaches a barrier, polls or ends. */

static void add_path(Warp *w, s32 pc, u32 lanes) {
    if (!lanes) return;
    for (int i = 0; i < w->path_count; i++)
        if (w->paths[i].pc == pc) {
            w->paths[i].lanes |= lanes;
            return;
        }
    w->paths[w->path_count++] = (Path){pc, lanes};
}

/* Whether all the lanes that an operation needs are at it. */
INLINE bool is_gathered(const Warp *w, const Op *op, u32 lanes) {
    return op->members < 0 || lanes == w->live || !(w->r[op->members][__builtin_ctz(lanes)] & w->live & ~lanes);
}

/* The lanes that are furthest behind go first, so that paths meet again. */
static Path take_path(Warp *w, const Op *ops) {
    int best = -1;
    for (int i = 0; i < w->path_count; i++)
        if (is_gathered(w, ops + w->paths[i].pc, w->paths[i].lanes) && (best < 0 || w->paths[i].pc < w->paths[best].pc))
            best = i;
    if (best < 0) {
        w->op = ops + w->paths[0].pc;
        fail(w, "LAUNCH_FAILED", "a warp's lanes wait for each other at different instructions");
    }
    Path path = w->paths[best];
    w->paths[best] = w->paths[--w->path_count];
    return path;
}

static u32 live_warps(const Block *b) {
    u32 warps = 0;
    for (int i = 0; i < b->warp_count; i++) warps |= (u32)(b->warps[i].live != 0) << i;
    return warps;
}

/* A barrier with no count is for every warp that has not ended. */
static void release_if_full(Block *b, Barrier *barrier) {
    u32 live = live_warps(b);
    if (barrier->expected ? 32u * __builtin_popcount(barrier->arrived) < barrier->expected
                          : (live & ~barrier->arrived) != 0)
        return;
    for (int i = 0; i < b->warp_count; i++)
        if (barrier->waiting >> i & 1) {
            Warp *w = b->warps + i;
            w->waiting = false, w->votes = barrier->votes, w->voters = barrier->voters;
            order_departure(w, barrier);
        }
    if (!(live & ~barrier->waiting)) b->synced = ++b->tick;
    *barrier = (Barrier){0};
}

/* Takes the barrier's number, its count of threads or 0, and a predicate. p[0] is whether the warp waits. */
OP(barrier) {
    u32 first = __builtin_ctz(lanes), number = R(0)[first], expected = R(1)[first];
    if (number >= BARRIERS || expected % 32)
        fail(w, "ILLEGAL_INSTRUCTION", "there is no barrier %u for %u threads", number, expected);
    Barrier *barrier = w->block->barriers + number;
    if (barrier->arrived && barrier->expected != expected)
        fail(w, "ILLEGAL_INSTRUCTION", "warps give barrier %u different counts", number);
    barrier->expected = expected, barrier->arrived |= 1u << w->id, barrier->waiting |= (u32)op->p[0] << w->id;
    barrier->votes += __builtin_popcount(ballot(R(2)) & lanes), barrier->voters += __builtin_popcount(lanes);
    w->waiting = op->p[0], w->yielded = true;
    order_arrival(w, barrier);
    release_if_full(w->block, barrier);
}

static void leave(Warp *w, u32 lanes) {
    if ((w->live &= ~lanes)) return;
    for (Barrier *barrier = w->block->barriers; barrier < w->block->barriers + BARRIERS; barrier++)
        if (barrier->arrived) release_if_full(w->block, barrier);
}

/* Runs some lanes until they branch, yield or leave. Lanes on their own take one step, as others may be just ahead. */
static s64 follow(Warp *w, const Op *ops, const s32 *operands, Path path) {
    s64 executed = 0;
    const bool is_alone = path.lanes != w->live;
    for (const Op *op = ops + path.pc;; op++) {
        executed += op->flags & STARTS_INSTRUCTION;
        if (op->kind == PURE && op->guard < 0 && !is_alone && !w->watched) {
            op->run(w, op, operands + op->operands, path.lanes);
            continue;
        }
        u32 lanes = path.lanes;
        s32 next = op + 1 - ops;
        w->op = op;
        if (op->guard >= 0) {
            require_defined(w, op->guard, lanes);
            lanes &= ballot(w->r[op->guard]) ^ (op->flags & NEGATED ? ~0u : 0);
        }
        if (lanes && (op->kind == BRANCH || op->kind == EXIT)) {
            if (op->kind == BRANCH) add_path(w, op->p[0], lanes);
            else leave(w, lanes);
            add_path(w, next, path.lanes & ~lanes);
            return executed;
        }
        if (lanes) execute(w, op, operands + op->operands, lanes);
        /* An instruction's operations share temporary registers, so they run together. */
        if (w->yielded || (is_alone && op[1].flags & STARTS_INSTRUCTION)) {
            add_path(w, next, path.lanes);
            return executed;
        }
    }
}

static void start_warp(Block *b, Warp *w) {
    const Launch *launch = b->launch;
    w->live = low_bits(launch->threads - 32 * w->id);
    w->paths[0] = (Path){0, w->live}, w->path_count = 1;
    w->watched = w->waiting = w->in_twin = w->saw_undefined = w->fenced = false, w->early = launch->overlapping;
    w->copies.first = w->copies.end = w->wgmmas.first = w->wgmmas.end = 0;
    w->retired = ++w->wgmmas.committed, w->since = b->tick;
    for (int i = 0; w->undefined && i < launch->registers; i++) w->state[i].origin = 0;
    w->undefined = 0;
    for (int i = 0; i < launch->unset_count; i++) fill(w->r[launch->unset[i]], ~0u);
    fill(w->r[PROGRAM_X], b->program % launch->grid[0]);
    fill(w->r[PROGRAM_Y], b->program / launch->grid[0] % launch->grid[1]);
    fill(w->r[PROGRAM_Z], b->program / launch->grid[0] / launch->grid[1]);
    fill(w->r[MULTIPROCESSOR], b->program % launch->multiprocessors);
    memset(w->local, POISON, 32 * launch->local_bytes);
}

/* Returns how many instructions its warps ran. */
static s64 run_block(Block *b, bool backwards) {
    const Launch *launch = b->launch;
    s64 total = 0;
    b->started = b->synced = ++b->tick, b->fences = 1, b->executed = b->polls = 0;
    for (int i = 0; i < BARRIERS; i++)
        if (b->barriers[i].arrived) b->barriers[i] = (Barrier){0};
    for (int i = 0; i < b->warp_count; i++) start_warp(b, b->warps + i);
    for (u32 live; (live = live_warps(b));) {
        bool has_run = false;
        for (int i = 0; i < b->warp_count; i++) {
            Warp *w = b->warps + (backwards ? b->warp_count - 1 - i : i);
            for (w->yielded = false; w->live && !w->waiting && !w->yielded; has_run = true) {
                s64 executed = follow(w, launch->ops, launch->operands, take_path(w, launch->ops));
                total += executed;
                if ((b->executed += executed) > launch->instruction_limit)
                    fail(w, "LAUNCH_TIMEOUT", "a program has not ended after %lld instructions",
                         launch->instruction_limit);
            }
        }
        if (!has_run)
            fail(b->warps + __builtin_ctz(live), "LAUNCH_TIMEOUT", "every warp waits at a barrier that cannot fill");
    }
    return total;
}

static void prepare(Block *b) {
    const Launch *launch = b->launch;
    size_t file = (2 * launch->registers + MAX_OUTPUTS) * sizeof(Register),
           states = launch->registers * sizeof(RegisterState);
    size_t each = (file + states + 32 * launch->local_bytes + 63) & -64;
    b->warp_count = (launch->threads + 31) / 32;
    for (int i = 0; i < MAX_WARPS; i++) b->warps[i].block = b, b->warps[i].id = i, b->warps[i].op = NULL;
    if (each * b->warp_count > b->arena_bytes) {
        free(b->arena);
        b->arena = aligned_alloc(64, each * b->warp_count);
        b->arena_bytes = b->arena ? each * b->warp_count : 0;
        if (!b->arena) fail(b->warps, "OUT_OF_MEMORY", "the simulator has no room for a block's registers");
    }
    for (Warp *w = b->warps; w < b->warps + b->warp_count; w++) {
        u8 *own = (u8 *)b->arena + w->id * each;
        w->r = (Register *)own, w->state = memset(own + file, 0, states), w->local = own + file + states;
        w->undefined = w->held_until = w->wgmmas.committed = w->copies.committed = 0;
        for (int i = 0; i < launch->constant_count; i++)
            fill(w->r[launch->constants[2 * i]], launch->constants[2 * i + 1]);
        for (int l = 0; l < 32; l++) w->r[THREAD][l] = 32 * w->id + l, w->r[LANE][l] = l, w->r[WARP][l] = w->id;
    }
}

EXPORT Block *new_worker(void) { return calloc(1, sizeof(Block)); }

/* Runs the launch's next programs, until none is left, one faults, or they have taken `enough` instructions. */
EXPORT void work(Block *b, Launch *launch, int worker, s64 enough) {
    b->launch = launch, b->worker = worker, b->loaded = b->stored = b->clock = 0;
    if (!setjmp(b->out)) {
        prepare(b);
        for (s64 done = 0, turn; done < enough && !SHARED_GET(launch->failed);) {
            SHARED_SET(launch->stuck_at[worker], -1);
            if ((turn = SHARED_ADD(launch->next, 1)) >= launch->programs) break;
            b->program = launch->order[turn];
            s64 executed = run_block(b, (turn + launch->clock) % 2);
            publish(b);
            done += executed, SHARED_ADD(launch->instructions, executed);
        }
    }
    SHARED_SET(launch->stuck_at[worker], 0);
    SHARED_ADD(launch->loaded, b->loaded), SHARED_ADD(launch->stored, b->stored);
}
