/*
 * A whole checkpoint, whose records may contradict each other, read and verified through the public API.
 *
 * The input is sections between dividers. The linker sends checksums and frames here: every checksum is 0,
 * and a frame is one stored byte whose "checksum" is the number of the section that it holds.
 */
#include <glob.h>
#include <limits.h>
#include <stdio.h>

#include "fuzz.h"
#include "ranks/notes.h"
#include "root.h"
#include "s3/profile.h"
#include "test/support/testing.h"

#define DIVIDER "\n=\xff=\n"
#define NAME "1steps"
#define BASE_NAME "0steps"
#define RANKS 2
#define MOST_BYTES (16 * KIB) /* that are read of one entry */

enum {
    MANIFEST_KEY,
    MANIFEST,
    NOTE,
    FIRST_DATA,
    FIRST_BASE_DATA = FIRST_DATA + RANKS,
    FIRST_FRAME = FIRST_BASE_DATA + RANKS,
    MOST_SECTIONS = 32
};

static struct buffer sections[MOST_SECTIONS];
static atomic_uint next_frame = FIRST_FRAME;

// NOLINTBEGIN(bugprone-reserved-identifier)
uint32_t __wrap_crc32c(uint32_t crc, const void *data, size_t size);
uint32_t __wrap_crc32c_uncached(const void *data, size_t size);
uint32_t __wrap_crc32c_join(uint32_t first, uint32_t second, uint64_t second_size);
__typeof__(frame_pack) __wrap_frame_pack;
__typeof__(frame_unpack) __wrap_frame_unpack;

uint32_t __wrap_crc32c(uint32_t crc, const void *data, size_t size)
{
    REQUIRE(!size || __builtin_memchr(data, 0, size) || data); /* so that the sanitizer sees the range */
    (void)crc;
    return 0;
}

uint32_t __wrap_crc32c_join(uint32_t first, uint32_t second, uint64_t second_size)
{
    (void)first, (void)second, (void)second_size;
    return 0;
}

uint32_t __wrap_crc32c_uncached(const void *data, size_t size)
{
    return __wrap_crc32c(0, data, size);
}

s3ckpt_status __wrap_frame_pack(const struct buffer *content, struct buffer *out, struct frame *frame,
                                s3ckpt_error *error)
{
    (void)error;
    *frame = (struct frame){1, next_frame++};
    REQUIRE(frame->crc32c < MOST_SECTIONS);
    buffer_append(&sections[frame->crc32c], content->data, content->size);
    buffer_append(out, "", 1);
    return S3CKPT_OK;
}

s3ckpt_status __wrap_frame_unpack(const void *stored, struct frame frame, struct buffer *content,
                                  s3ckpt_error *error)
{
    if (frame.crc32c >= MOST_SECTIONS)
        return fail_malformed(error);
    __wrap_crc32c(0, stored, frame.size);
    buffer_truncate(content, 0);
    buffer_append(content, buffer_text(&sections[frame.crc32c]), sections[frame.crc32c].size);
    return S3CKPT_OK;
}
// NOLINTEND(bugprone-reserved-identifier)

static void clear_sections(void)
{
    for (size_t i = 0; i < MOST_SECTIONS; i++)
        buffer_free(&sections[i]);
    next_frame = FIRST_FRAME;
}

/* ---- Seeds: real saves ---- */

static s3ckpt_state *describe(int rank, bool ragged, int step)
{
    static float floats[512];
    static char zeros[64], words[300] = "words";
    static int64_t tokens = 12345;
    for (size_t i = 0; i < COUNT_OF(floats); i++)
        floats[i] = i < 256 ? 1 / (float)(i + 1000) : (float)(i % 7);
    floats[100] *= 1 + (float)step / 1e6F;
    floats[300] += (float)step;
    s3ckpt_state *state;
    REQUIRE(s3ckpt_state_new(&state) == S3CKPT_OK);
    s3ckpt_add_tensor(state, "grid",
                      &S3CKPT_TENSOR(.data = floats + 256L * rank, .dtype = S3CKPT_F32, .ndim = 2,
                                     .shape = {16, 32}, .offset = S3CKPT_DIMS(0, 16L * rank),
                                     .extent = S3CKPT_DIMS(16, 16)));
    s3ckpt_add_int(state, "tokens", &tokens);
    if (!ragged)
        return state;
    s3ckpt_add_tensor(state, "flat",
                      &S3CKPT_TENSOR(.data = floats, .dtype = S3CKPT_I16, .ndim = 3, .shape = {3, 3, 3},
                                     .flat = S3CKPT_RANGE(14L * rank, 14)));
    s3ckpt_add_bytes(state, "own", words, sizeof words >> rank, S3CKPT_PER_RANK);
    s3ckpt_add_bytes(state, "differing", words, 20U >> rank, 0);
    s3ckpt_add_tensor(state, "drifted",
                      &S3CKPT_TENSOR(.data = floats + rank, .dtype = S3CKPT_F32, .ndim = 1, .shape = {4},
                                     .replica = rank, .replicas = RANKS));
    s3ckpt_add_bytes(state, "zeros", zeros, sizeof zeros, 0);
    return state;
}

static void save(const char *folder, bool ragged, bool incremental)
{
    char run_id[S3CKPT_RUN_ID_SIZE];
    s3ckpt_root *roots[RANKS];
    REQUIRE(s3ckpt_new_run_id(run_id, NULL) == S3CKPT_OK);
    for (int rank = 0; rank < RANKS; rank++)
        REQUIRE(!s3ckpt_open(
            &roots[rank], folder,
            &S3CKPT_OPTIONS(.rank = rank, .world_size = RANKS, .run_id = run_id,
                            .compression = incremental ? S3CKPT_COMPRESS_OFF : S3CKPT_COMPRESS_ON,
                            .incremental = incremental),
            NULL));
    for (int step = !incremental; step <= 1; step++) {
        for (int rank = 0; rank < RANKS; rank++) {
            s3ckpt_state *state = describe(rank, ragged, step);
            REQUIRE(s3ckpt_save(roots[rank], step, state, NULL, NULL, NULL, NULL) == S3CKPT_OK);
            s3ckpt_state_free(state);
        }
        for (int rank = 0; rank < RANKS; rank++)
            REQUIRE(s3ckpt_flush(roots[rank], NULL) == S3CKPT_OK);
    }
    REQUIRE(note_post(&roots[0]->ranks, "note", NULL, "data", 4, &(struct call){0}) == S3CKPT_OK);
    for (int rank = 0; rank < RANKS; rank++)
        REQUIRE(s3ckpt_close(roots[rank], NULL) == S3CKPT_OK);
}

static void take_file(size_t section, const char *folder, const char *pattern)
{
    glob_t found;
    char path[PATH_MAX];
    text_print(path, sizeof path, "%s/%s", folder, pattern);
    REQUIRE(glob(path, 0, NULL, &found) == 0 && read_small_file(*found.gl_pathv, &sections[section]) == 0);
    if (section == MANIFEST)
        buffer_print(&sections[MANIFEST_KEY], "%s", strrchr(*found.gl_pathv, '/') + 1);
    globfree(&found);
}

static bool restore(void);

static void seed(bool ragged, bool incremental)
{
    char *folder = temp_folder_new();
    save(folder, ragged, incremental);
    take_file(MANIFEST, folder, NAME "/manifest-*");
    take_file(NOTE, folder, "note");
    for (size_t rank = 0; rank < RANKS; rank++)
        take_file(FIRST_DATA + rank, folder, key_format(NAME "/*/data/%05zu-*", rank).text);
    for (size_t rank = 0; incremental && rank < RANKS; rank++)
        take_file(FIRST_BASE_DATA + rank, folder, key_format(BASE_NAME "/*/data/%05zu-*", rank).text);
    temp_folder_free(folder);
    REQUIRE(restore());

    struct buffer input = {0};
    for (size_t i = 0; i < next_frame; i++) {
        buffer_append(&input, sections[i].data, sections[i].size);
        buffer_print(&input, DIVIDER);
    }
    fuzz_seed(input.data, input.size);
    buffer_free(&input);
    clear_sections();
}

void fuzz_seeds(void)
{
    seed(false, false);
    seed(true, false);
    seed(true, true);
}

/* ---- A store that serves the sections ---- */

static s3ckpt_status get(struct store *store, const char *key, uint64_t offset, uint64_t size,
                         store_sink *sink, void *user, const struct call *call)
{
    (void)store;
    static const char frames[MOST_SECTIONS];
    const char *data = strstr(key, "/data/"), *bytes = frames;
    size_t length = sizeof frames;
    if (data) {
        const struct buffer *section =
            &sections[(strncmp(key, NAME, strlen(NAME)) ? FIRST_BASE_DATA : FIRST_DATA) +
                      strtoul(data + strlen("/data/"), NULL, 10) % RANKS];
        bytes = section->data, length = section->size;
    }
    REQUIRE(size > 0);
    if (offset > length || size > length - offset)
        return fail(call->error, S3CKPT_DAMAGED, "the object is too short");
    /* In two pieces, as a network may bring it. */
    if (size > 1)
        TRY(sink(user, bytes + offset, size / 2, call->error));
    return sink(user, bytes + offset + size / 2, size - size / 2, call->error);
}

static s3ckpt_status load(struct store *store, const char *key, size_t limit, struct buffer *content,
                          const struct call *call)
{
    (void)store, (void)limit, (void)call;
    const struct buffer *section = &sections[strcmp(key, "note") ? MANIFEST : NOTE];
    buffer_truncate(content, 0);
    buffer_append(content, section->data, section->size);
    return S3CKPT_OK;
}

static s3ckpt_status list(struct store *store, const char *prefix, bool shallow, store_visitor *visit,
                          void *user, const struct call *call)
{
    (void)store, (void)shallow;
    struct key key = key_format(NAME "/%s", buffer_text(&sections[MANIFEST_KEY]));
    if (strncmp(key.text, prefix, strlen(prefix)) != 0)
        return S3CKPT_OK;
    return visit(user, &(struct store_item){.key = key.text, .size = sections[MANIFEST].size}, call->error);
}

static s3ckpt_status put(struct store *store, const char *key, const struct store_body *body,
                         const struct call *call)
{
    (void)store, (void)body, (void)call;
    REQUIRE(strstr(key, "/damaged-") && key[0] != '.');
    return S3CKPT_OK;
}

static s3ckpt_root *the_root(void)
{
    static const struct store_ops ops = {.get = get, .load = load, .list = list, .put = put};
    static struct store store = {.ops = &ops, .url = "/fuzz"};
    static s3ckpt_root *root;
    if (!root) {
        REQUIRE(!s3ckpt_open(&root, store.url, &S3CKPT_OPTIONS(.connections = 1, .threads = 1), NULL));
        root->series.store->ops->close(root->series.store);
        root->series.store = root->ranks.store = &store;
    }
    return root;
}

/* ---- Reading ---- */

struct want {
    char *data;
    size_t size;
};

/* Asks for a box at the entry's far corner, which is all of a small one. */
static struct want ask(s3ckpt_state *state, const s3ckpt_entry *entry, int rank)
{
    int64_t offset[S3CKPT_MAX_DIMS], extent[S3CKPT_MAX_DIMS];
    struct want want = {.size = s3ckpt_dtype_size(entry->dtype)};
    for (int d = 0; d < entry->ndim; d++) {
        extent[d] = MIN(entry->shape[d], (int64_t)(MOST_BYTES / MAX(want.size, 1)));
        offset[d] = entry->shape[d] - extent[d];
        want.size *= (size_t)extent[d];
    }
    REQUIRE(want.data = malloc(want.size));
    unsigned flags = rank ? S3CKPT_FROM_RANK : 0;
    s3ckpt_tensor tensor =
        S3CKPT_TENSOR(.data = want.data, .dtype = entry->dtype, .ndim = entry->ndim, .offset = offset,
                      .extent = extent, .flags = flags, .from_rank = rank);
    memcpy(tensor.shape, entry->shape, sizeof tensor.shape);
    if (entry->kind == S3CKPT_KIND_TENSOR)
        s3ckpt_add_tensor(state, entry->name, &tensor);
    else
        s3ckpt_add_blob(state, entry->name,
                        &S3CKPT_BLOB(.data = want.data, .length = want.size, .kind = entry->kind,
                                     .flags = flags, .from_rank = rank));
    return want;
}

/* Success means that every byte was written, so two reads over different bytes must end alike. */
static bool read_entry(s3ckpt_checkpoint *checkpoint, const s3ckpt_entry *entry, int rank)
{
    s3ckpt_error error;
    s3ckpt_state *state;
    REQUIRE(s3ckpt_state_new(&state) == S3CKPT_OK);
    struct want want = ask(state, entry, rank);
    struct buffer first = {0};
    memset(want.data, 1, want.size);
    bool filled = s3ckpt_checkpoint_read(checkpoint, state, NULL, &error) == S3CKPT_OK;
    if (filled && memchr(want.data, 1, want.size)) {
        buffer_append(&first, want.data, want.size);
        memset(want.data, 2, want.size);
        REQUIRE(s3ckpt_checkpoint_read(checkpoint, state, NULL, &error) == S3CKPT_OK);
        REQUIRE(!memcmp(first.data, want.data, want.size));
    }
    buffer_free(&first);
    free(want.data);
    s3ckpt_state_free(state);
    return filled;
}

static void see_box(void *user, int rank, const int64_t *offset, const int64_t *extent)
{
    const s3ckpt_entry *entry = user;
    REQUIRE(rank >= 0);
    for (int d = 0; offset && d < entry->ndim; d++)
        REQUIRE(offset[d] >= 0 && extent[d] >= 0 && extent[d] <= entry->shape[d] - offset[d]);
}

/* Whether every entry could be read. */
static bool restore(void)
{
    s3ckpt_error error;
    s3ckpt_checkpoint *checkpoint;
    if (s3ckpt_checkpoint_open(&checkpoint, the_root(), 1, NULL, &error) != S3CKPT_OK)
        return false;
    bool whole = true;
    const s3ckpt_entry *entry;
    for (size_t i = 0; (entry = s3ckpt_checkpoint_entry(checkpoint, i)); i++) {
        s3ckpt_checkpoint_boxes(checkpoint, entry, see_box, (void *)entry);
        if (entry->differs)
            whole &= read_entry(checkpoint, entry, 0);
        int rank = entry->per_rank || entry->differs ? RANKS - 1 : 0;
        if (rank)
            s3ckpt_checkpoint_find_rank(checkpoint, entry->name, rank, &entry, &error);
        whole &= entry && read_entry(checkpoint, entry, rank);
    }
    s3ckpt_checkpoint_verify(checkpoint, false, NULL, NULL, &error);
    s3ckpt_checkpoint_close(checkpoint);
    return whole;
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)text;
    const char *end = data + size, *stop;
    for (size_t i = 0;
         i < MOST_SECTIONS && (stop = memmem(data, (size_t)(end - data), DIVIDER, strlen(DIVIDER)));
         i++, data = stop + strlen(DIVIDER))
        buffer_append(&sections[i], data, (size_t)(stop - data));
    restore();

    s3ckpt_error error;
    struct note note = {0};
    REQUIRE(note_read(&the_root()->ranks, "note", &note, &(struct call){.error = &error}) == S3CKPT_OK);
    buffer_free(&note.data);
    clear_sections();
}
