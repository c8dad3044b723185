/* Random shapes, saved under random tilings and memory layouts, come back exactly under others. */
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/random.h"
#include "base/size.h"
#include "format/box.h"
#include "test/support/scene.h"

enum { TENSORS = 6, FILLER = 0xa5 };

struct whole {
    char name[16];
    struct form form;
    unsigned char *bytes;
};

/* Memory that a state points into, and what it should hold. */
struct held {
    unsigned char *memory, *expected;
    size_t size;
};

struct world {
    struct scene *scene;
    uint64_t random;
    bool saving;
    ARRAY(struct held) held;
};

static int64_t below(struct world *world, int64_t limit)
{
    return (int64_t)(hash_mix(++world->random) % (uint64_t)limit);
}

static void invent(struct world *world, struct whole *whole, int number)
{
    static const s3ckpt_dtype dtypes[] = {S3CKPT_U8, S3CKPT_BF16, S3CKPT_F32, S3CKPT_I64, S3CKPT_C128};
    struct form *form = &whole->form;
    text_print(whole->name, sizeof whole->name, "t/#%d", number);
    *form = (struct form){S3CKPT_KIND_TENSOR,
                          dtypes[below(world, COUNT_OF(dtypes))],
                          (int)below(world, number ? 9 : 3) + !number,
                          {0}};
    /* The first is large enough for several chunks, and for replicas to share. */
    int64_t room = (number ? 4000 : 3000000) / (int64_t)s3ckpt_dtype_size(form->dtype);
    for (int d = 0; d < form->ndim; d++) {
        int64_t most = d == form->ndim - 1 ? room : MIN(room, number ? 5 : 90);
        form->shape[d] = below(world, 40) ? 1 + below(world, most) : 0;
        room /= MAX(form->shape[d], 1);
    }
    size_t size = form_bytes(form);
    whole->bytes = malloc(size + 1);
    assert_non_null(whole->bytes);
    fill_noise(whole->bytes, size, world->random);
    for (size_t i = 0, mask = (size_t)below(world, 3); mask && i < size; i++)
        whole->bytes[i] &= mask == 1 ? 3 : i < size / 2 ? 0 : 255; /* work for the codecs */
}

/* Lays out elements `start` to `end` of the box one at a time, sharing no arithmetic with the library. */
static unsigned char *lay_out(struct world *world, const struct whole *whole, const struct box *box,
                              const int64_t *strides, int64_t start, int64_t end, int64_t capacity)
{
    size_t item = s3ckpt_dtype_size(whole->form.dtype);
    struct held held = {malloc((size_t)capacity * item + 1), malloc((size_t)capacity * item + 1),
                        (size_t)capacity * item};
    assert_true(held.memory && held.expected && array_push(&world->held, held));
    memset(held.memory, FILLER, held.size);
    memset(held.expected, FILLER, held.size);
    for (int64_t i = start; i < end; i++) {
        int64_t rest = i, global = 0, scale = 1, local = strides ? 0 : i - start;
        for (int d = whole->form.ndim - 1; d >= 0; d--) {
            global += (box->offset[d] + rest % box->extent[d]) * scale;
            local += strides ? rest % box->extent[d] * strides[d] : 0;
            rest /= box->extent[d];
            scale *= whole->form.shape[d];
        }
        memcpy(held.expected + (size_t)local * item, whole->bytes + (size_t)global * item, item);
    }
    if (world->saving)
        memcpy(held.memory, held.expected, held.size);
    return held.memory;
}

/* Gives the box to ranks: dense, strided, as two flat ranges, or replicated. */
static void deal(struct world *world, const struct whole *whole, const struct box *box)
{
    struct scene *scene = world->scene;
    int ndim = whole->form.ndim, rank = (int)below(world, scene->world_size);
    int64_t count = box_elements(ndim, box), strides[S3CKPT_MAX_DIMS], capacity = 1;
    s3ckpt_tensor tensor =
        S3CKPT_TENSOR(.dtype = whole->form.dtype, .ndim = ndim, .offset = box->offset, .extent = box->extent);
    memcpy(tensor.shape, whole->form.shape, sizeof tensor.shape);
    s3ckpt_range rest;
    int64_t style = below(world, 4);
    if (style == 0) {
        int64_t cut = below(world, count + 1);
        tensor.flat = S3CKPT_RANGE(0, cut);
        tensor.data = lay_out(world, whole, box, NULL, 0, cut, cut);
        OK(s3ckpt_add_tensor(scene->states[below(world, scene->world_size)], whole->name, &tensor));
        rest = (s3ckpt_range){cut, count - cut + 3};
        tensor.flat = &rest;
        tensor.data = lay_out(world, whole, box, NULL, cut, count, rest.count);
    } else if (style == 1) {
        for (int i = 0, first = (int)below(world, MAX(ndim, 1)); i < ndim; i++) {
            strides[(first + i) % ndim] = capacity;
            capacity *= box->extent[(first + i) % ndim] + (i < 2);
        }
        tensor.strides = strides;
        tensor.data = lay_out(world, whole, box, strides, 0, count, capacity);
    } else {
        tensor.replicas = style == 2 ? scene->world_size : 0;
        for (; tensor.replica + 1 < tensor.replicas;
             tensor.replica++, rank = (rank + 1) % scene->world_size) {
            tensor.data = lay_out(world, whole, box, NULL, 0, count, count);
            OK(s3ckpt_add_tensor(scene->states[rank], whole->name, &tensor));
        }
        tensor.data = lay_out(world, whole, box, NULL, 0, count, count);
    }
    OK(s3ckpt_add_tensor(scene->states[rank], whole->name, &tensor));
}

static void tile(struct world *world, const struct whole *whole, struct box box,
                 int depth) // NOLINT(misc-no-recursion)
{
    if (!whole->form.ndim || !depth || !below(world, 4)) {
        deal(world, whole, &box);
        return;
    }
    int64_t d = below(world, whole->form.ndim), cut = below(world, box.extent[d] + 1);
    struct box upper = box;
    box.extent[d] = cut;
    upper.offset[d] += cut;
    upper.extent[d] -= cut;
    tile(world, whole, box, depth - 1);
    tile(world, whole, upper, depth - 1);
}

static void launch(struct world *world, const struct whole *wholes, bool saving)
{
    int ranks = 1 + (int)below(world, 4), coordinator = (int)below(world, ranks);
    uint64_t budget = below(world, 2) ? 4 * MIB : 0;
    scene_launch(world->scene, ranks,
                 S3CKPT_OPTIONS(.coordinator = coordinator, .memory_budget = budget, .keep = 1,
                                .compression = (s3ckpt_compression)below(world, 3)));
    world->saving = saving;
    for (int i = 0; i < TENSORS; i++)
        tile(world, &wholes[i], form_box(&wholes[i].form), 4);
}

static void check_and_free(struct world *world, int64_t seed)
{
    for (size_t i = 0; i < world->held.count; i++) {
        struct held *held = &world->held.items[i];
        if (memcmp(held->memory, held->expected, held->size) != 0)
            print_error("seed %lld\n", (long long)seed);
        assert_memory_equal(held->memory, held->expected, held->size);
        free(held->memory);
        free(held->expected);
    }
    world->held.count = 0;
}

static void any_tiling_restores_under_any_other(void **state)
{
    struct scene *scene = *state;
    struct world world = {.scene = scene};
    for (int64_t seed = 0; seed < (testing_in_full() ? 200 : 30); seed++) {
        struct whole wholes[TENSORS];
        world.random = (uint64_t)seed << 32;
        for (int i = 0; i < TENSORS; i++)
            invent(&world, &wholes[i], i);
        launch(&world, wholes, true);
        OK(scene_save(scene, seed, &S3CKPT_SAVE_OPTIONS(.blocking = scene->world_size == 1)));
        check_and_free(&world, seed);
        launch(&world, wholes, false);
        for (int rank = 0; rank < scene->world_size; rank++)
            OK(scene_read(scene, rank));
        check_and_free(&world, seed);
        for (int i = 0; i < TENSORS; i++)
            free(wholes[i].bytes);
    }
    free(world.held.items);
}

int main(void)
{
    const struct CMUnitTest tests[] = {scene_test(any_tiling_restores_under_any_other)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
