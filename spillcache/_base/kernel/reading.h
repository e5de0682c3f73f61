// Reading pieces of chunks from files, on one thread or several.
//
// Files are read with `pread` and never mapped, so one that is cut short is a failed read and not a signal.
#pragma once

#include "chunks.h"
#include "crew.h"

// The first two count decoded bytes.
enum {
    FETCH_NBYTES = 1 << 18,   // neighbouring chunks share a `pread` up to this, which stays in the cache
    THREAD_NBYTES = 1 << 19,  // the least to read that repays starting a thread
    MAX_THREADS = 16,
};

// Where a stored chunk lies: an entry of a shard's index, and so untrusted.
typedef struct {
    uint64_t offset, nbytes;
} Entry;

// `count` items from item `start` of a chunk go to item `at` of the result.
typedef struct {
    uint64_t chunk, start, count, at;
} Piece;

// Where a piece's chunk lies.
typedef struct {
    int fd;
    Entry entry;
} Place;

// One `pread`, and the pieces from `first` to `stop` that it serves.
typedef struct {
    size_t first, stop, nbytes, chunks;
} Fetch;

// One thread's room for an unpacked block, and for a fetch.
typedef struct {
    uint8_t *block, *stored;
} Room;

// The caller sets the first five, and has checked that each piece lies within a chunk and within `out`.
typedef struct {
    Layout layout;
    Widening widening;
    const Piece *pieces;
    const Place *places;
    uint8_t *out;
    Fetch *fetches;
    size_t fetch_count;
    Room *rooms;
    atomic_size_t next_fetch;
    atomic_size_t done;  // lowered to each piece that fails
} Read;

// Groups the pieces into fetches, up to the first whose chunk has an impossible size. Returns how many.
static size_t plan_fetches(Read *self, size_t count) {
    Fetch *last = NULL;
    for (size_t i = 0; i < count; i++) {
        const Place place = self->places[i];
        const size_t nbytes = place.entry.nbytes;
        if (nbytes < CRC_NBYTES || nbytes > self->layout.nbytes + MAX_OVERHEAD) return i;
        if (!last || self->pieces[i].chunk != self->pieces[i - 1].chunk) {
            const Place *head = last ? &self->places[last->first] : NULL;
            const uint64_t end = head ? head->entry.offset + last->nbytes : 0;
            bool follows = head && place.fd == head->fd && place.entry.offset == end;
            if (!follows || (last->chunks + 1) * self->layout.nbytes > FETCH_NBYTES)
                *(last = &self->fetches[self->fetch_count++]) = (Fetch){.first = i};
            last->nbytes += nbytes;
            last->chunks++;
        }
        last->stop = i + 1;
    }
    return count;
}

// Reads, checks and decodes. Returns the first piece that fails for any reason, or else `fetch.stop`.
FAST size_t perform(const Read *read, Room room, Fetch fetch) {
    const Place head = read->places[fetch.first];
    if (pread(head.fd, room.stored, fetch.nbytes, (off_t)head.entry.offset) != (ssize_t)fetch.nbytes)
        return fetch.first;
    const size_t itemsize = read->layout.itemsize, out_itemsize = result_itemsize(read->widening, itemsize);
    Decoder decoder = {.nbytes = read->layout.nbytes, .itemsize = itemsize, .scratch = room.block};
    for (size_t i = fetch.first; i < fetch.stop; i++) {
        const Piece piece = read->pieces[i];
        const Entry entry = read->places[i].entry;
        const uint8_t *stored = room.stored + (entry.offset - head.entry.offset);
        uint8_t *out = read->out + piece.at * out_itemsize;
        const Upcoming upcoming = {out, piece.count * out_itemsize};
        bool is_open = i > fetch.first && piece.chunk == read->pieces[i - 1].chunk;
        if (!is_open && !open_chunk(&decoder, read->layout.compressed, stored, entry.nbytes, upcoming))
            return i;
        size_t start = piece.start * itemsize, stop = start + piece.count * itemsize;
        if (!decode_range(&decoder, start, stop, read->widening, out)) return i;
    }
    return fetch.stop;
}

// Fetches are taken in order, so each one before a failure is finished by some thread.
static void take_fetches(void *job, size_t member) {
    Read *read = job;
    for (size_t next; (next = atomic_fetch_add(&read->next_fetch, 1)) < read->fetch_count;) {
        const Fetch fetch = read->fetches[next];
        size_t done = atomic_load(&read->done);
        if (fetch.first >= done) break;
        const size_t reached = perform(read, read->rooms[member], fetch);
        while (reached < fetch.stop && reached < done)
            if (atomic_compare_exchange_weak(&read->done, &done, reached)) break;
    }
}

// Performs the fetches on up to `threads` threads, of which the caller's is one. False if memory is short.
static bool perform_all(Read *self, size_t threads) {
    size_t total = 0, largest = 0;
    for (const Fetch *fetch = self->fetches; fetch < self->fetches + self->fetch_count; fetch++) {
        total += fetch->chunks * self->layout.nbytes;
        if (fetch->nbytes > largest) largest = fetch->nbytes;
    }
    threads = least(least(threads, MAX_THREADS), least(total / THREAD_NBYTES, self->fetch_count));
    Room rooms[MAX_THREADS];
    size_t count = 0;
    bool equipped = true;
    do {
        rooms[count] = (Room){malloc(block_room(self->layout)), malloc(largest + SLACK)};
        equipped &= rooms[count].block && rooms[count].stored;
    } while (++count < threads);
    self->rooms = rooms;
    if (equipped) share(take_fetches, self, count);
    while (count--) {
        free(rooms[count].block);
        free(rooms[count].stored);
    }
    return equipped;
}

// Reads `count` pieces, at least one. Returns how many from the first on are done, or -1 if memory is short.
static ssize_t read_pieces(Read *self, size_t count, size_t threads) {
    if (!(self->fetches = malloc(count * sizeof(Fetch)))) return -1;
    atomic_store(&self->done, plan_fetches(self, count));
    bool performed = perform_all(self, threads);
    free(self->fetches);
    return performed ? (ssize_t)atomic_load(&self->done) : -1;
}
