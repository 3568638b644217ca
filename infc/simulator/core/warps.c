/* Operations among the lanes of a warp. An operand named `members` gives each lane its group. */

/* Gives a value and whether its lane was in range. p[0] is up, down, bfly or idx. */
OP(shuffle) {
    Register value, in_range;
    const u32 *in = R(2), *by = R(3), *limits = R(4);
    const int mode = op->p[0];
    for (s32 l = 0; l < 32; l++) {
        s32 b = by[l] & 31, segment = limits[l] >> 8 & 31, first = l & segment,
            last = first | (limits[l] & 31 & ~segment);
        s32 from = mode == 0 ? l - b : mode == 1 ? l + b : mode == 2 ? l ^ b : first | (b & ~segment);
        in_range[l] = mode == 0 ? from >= last : from <= last;
        value[l] = in_range[l] ? from : l;
    }
    for (int l = 0; l < 32; l++) value[l] = in[value[l]];
    memcpy(R(0), value, sizeof value), memcpy(R(1), in_range, sizeof in_range);
}

OP(active_lanes) { fill(R(0), lanes); }

/* Takes a predicate and the members. */
OP(ballot) {
    u32 *out = R(0), votes = ballot(R(1)) & lanes;
    const u32 *members = R(2);
    EVERY_LANE out[l] = votes & members[l];
}

/* The members that hold the same two words as this lane. */
OP(match) {
    Register out = {0};
    for (int own = 0; own < 32; own++)
        ACTIVE_LANES out[own] |= (u32)(R(1)[l] == R(1)[own] && R(2)[l] == R(2)[own]) << l & R(3)[own];
    memcpy(R(0), out, sizeof out);
}

/* Takes a value and the members. p[2] and p[3] are as for an atomic operation, and p[4] is whether a NaN wins. */
OP(reduce) {
    Register out = {0};
    for (u32 left = lanes; left;) {
        u32 first = __builtin_ctz(left), group = (R(2)[first] & left) | 1u << first, total = R(1)[first];
        for (u32 l = first + 1; l < 32; l++)
            if (group >> l & 1) total = combine(op, total, R(1)[l], 0, false);
        for (u32 l = first; l < 32; l++)
            if (group >> l & 1) out[l] = total;
        left &= ~group;
    }
    memcpy(R(0), out, sizeof out);
}

/* Of the last barrier: how many threads gave a true predicate, and how many took part. */
OP(barrier_votes) {
    fill(R(0), w->votes), fill(R(1), w->voters);
}

/* Time only goes forwards, by one nanosecond for each look and by the length of each sleep. */
OP(clock) {
    u64 now = w->block->launch->clock + ++w->block->clock;
    fill(R(0), now), fill(R(1), now >> 32);
}

OP(sleep) {
    Block *b = w->block;
    b->clock += R(0)[__builtin_ctz(lanes)], w->yielded = true;
    /* One warp gives the turns, so that it looks again after each. Such a wait has a time limit of its own. */
    if (!b->launch->let_others_run || w->id) return;
    b->polls = b->executed = 0;
    if (!b->launch->let_others_run()) fail(w, "LAUNCH_FAILED", "another device has faulted");
}

OP(nothing) {}
OP(trap) { fail(w, "LAUNCH_FAILED", "the kernel trapped"); }
