#include "state/scalar.h"

#include <jansson.h>
#include <math.h>
#include <string.h>

#define FLOAT_TAG "$float"

void scalar_redirect(struct form *form, struct view *view, char *text, size_t length)
{
    form->shape[0] = view->box.extent[0] = (int64_t)length;
    view->address = (uintptr_t)text;
}

size_t scalar_write(const struct item *item, char text[SCALAR_TEXT_SIZE])
{
    const void *variable = (const void *)(uintptr_t)item->view.address;
    json_t *value;
    if (item->scalar == SCALAR_INT) {
        value = json_integer(*(const int64_t *)variable);
    } else {
        double number = *(const double *)variable;
        value = isfinite(number) ? json_real(number)
                                 : json_pack("{ss}", FLOAT_TAG,
                                             isnan(number) ? "nan"
                                             : number > 0  ? "inf"
                                                           : "-inf");
    }
    size_t length = value ? json_dumpb(value, text, SCALAR_TEXT_SIZE, JSON_ENCODE_ANY | JSON_COMPACT) : 0;
    json_decref(value);
    return length;
}

static bool as_double(json_t *value, double *number)
{
    const char *tag = json_string_value(json_object_get(value, FLOAT_TAG));
    if (json_is_number(value))
        *number = json_number_value(value);
    else if (tag && strcmp(tag, "nan") == 0)
        *number = NAN;
    else if (tag && strcmp(tag + (*tag == '-'), "inf") == 0)
        *number = *tag == '-' ? -INFINITY : INFINITY;
    else
        return false;
    return true;
}

bool scalar_read(enum scalar type, const char *text, size_t length, void *variable)
{
    json_auto_t *value = json_loadb(text, length, JSON_DECODE_ANY, NULL);
    double number = 0;
    bool fits = type == SCALAR_INT ? json_is_integer(value) : as_double(value, &number);
    if (fits && type == SCALAR_INT)
        *(int64_t *)variable = json_integer_value(value);
    else if (fits)
        *(double *)variable = number;
    return fits;
}
