/* Finds accesses by two warps of a block that no barrier orders, in shared and in global memory.

   Each cell remembers which bytes each warp has read and written since the block's last full barrier. Barriers for
   some of the warps order accesses through the vector clocks in `Warp.known`. A store of the bytes that are there
   already races with nothing before it. The lanes of one warp run in step, so they never race. */

enum { READ, WRITE };

INLINE u16 bytes_of(u64 at, int size) { return ((1u << size) - 1) << (at & 15); }

INLINE Access *access_of(Block *b, const Cell *cell, int warp, int kind) {
    return &b->accesses[(cell - b->cells) * b->warp_count + warp][kind];
}

INLINE void note(Warp *w, Cell *cell, u16 bytes, int kind, u32 line, bool atomic) {
    u32 *warps = kind == WRITE ? &cell->writers : &cell->readers;
    Access *own = access_of(w->block, cell, w->id, kind);
    if (*warps >> w->id & 1 && own->tick >= w->since) bytes |= own->bytes;
    *own = (Access){w->block->tick, line, bytes, atomic};
    *warps |= 1u << w->id;
}

static void find_race(Warp *w, const Cell *cell, u64 at, u16 bytes, int kind, int other_kind, bool atomic) {
    u32 others = (other_kind == WRITE ? cell->writers : cell->readers) & ~(1u << w->id);
    for (; others; others &= others - 1) {
        int warp = __builtin_ctz(others);
        const Access *other = access_of(w->block, cell, warp, other_kind);
        if (other->bytes & bytes && other->tick >= w->known[warp] && !(atomic && other->atomic))
            fail(w, "LAUNCH_FAILED",
                 "a race in %s memory: this %s %#llx, which warp %d %s at line %u, with no barrier between",
                 at < SHARED_END ? "shared" : "global", kind == WRITE ? "writes" : "reads", at,
                 warp, other_kind == WRITE ? "wrote" : "read", other->line);
    }
}

INLINE void track_read(Warp *w, Cell *cell, u64 at, int size) {
    u16 bytes = bytes_of(at, size);
    if (RARELY(cell->writers & ~(1u << w->id))) {
        /* Where this warp wrote as well, the others wrote the same. */
        u16 own = cell->writers >> w->id & 1 ? access_of(w->block, cell, w->id, WRITE)->bytes : 0;
        find_race(w, cell, at, bytes & ~own, READ, WRITE, false);
    }
    note(w, cell, bytes, READ, w->op->line, false);
}

static u16 changed_bytes(u64 at, int size, const u8 *old, const u8 *new) {
    u16 changed = 0;
    for (int i = 0; i < size; i++) changed |= (old[i] != new[i]) << i;
    return changed << (at & 15);
}

INLINE void track_write(Warp *w, Cell *cell, u64 at, int size, const u8 *old, const u8 *new, bool atomic) {
    if (RARELY((cell->writers | cell->readers) & ~(1u << w->id))) {
        u16 changed = changed_bytes(at, size, old, new);
        find_race(w, cell, at, changed, WRITE, WRITE, atomic);
        find_race(w, cell, at, changed, WRITE, READ, false);
    }
    note(w, cell, bytes_of(at, size), WRITE, w->op->line, atomic);
}

/* Global memory has a small table of cells. An address whose place is taken goes unwatched until the next barrier. */
INLINE Cell *global_cell(Block *b, u64 at) {
    Cell *cell = b->cells + SHARED_END / 16 + ((at >> 4) + (at >> 17) * 1237 + (at >> 40) * 2731) % GLOBAL_CELLS;
    if (cell->tick < b->synced) *cell = (Cell){.tick = b->synced, .tag = at >> 4};
    return cell->tag == at >> 4 ? cell : NULL;
}

/* A warp arrives at a barrier, and those that waited there leave it. */
static void order_arrival(Warp *w, Barrier *barrier) {
    w->known[w->id] = w->since = ++w->block->tick;
    for (int i = 0; i < w->block->warp_count; i++) barrier->known[i] = MAX(barrier->known[i], w->known[i]);
}

static void order_departure(Warp *w, const Barrier *barrier) {
    for (int i = 0; i < w->block->warp_count; i++) w->known[i] = MAX(barrier->known[i], w->known[i]);
}
