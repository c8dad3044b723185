#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/size.h"

void *buffer_extend(struct buffer *buffer, size_t size)
{
    if (buffer->failed || !array_grow(&buffer->data, &buffer->capacity, buffer->size + 1, size, 1)) {
        buffer->failed = true;
        return NULL;
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    added[size] = '\0';
    return added;
}

void buffer_append(struct buffer *buffer, const void *data, size_t size)
{
    void *added = buffer_extend(buffer, size);
    if (added && size)
        memcpy(added, data, size);
}

void buffer_print(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *added = length < 0 ? NULL : buffer_extend(buffer, (size_t)length);
    if (!added) {
        buffer->failed = true;
        return;
    }
    va_start(arguments, format);
    vsnprintf(added, (size_t)length + 1, format, arguments);
    va_end(arguments);
}

void buffer_truncate(struct buffer *buffer, size_t size)
{
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

const char *buffer_text(const struct buffer *buffer)
{
    return buffer->data ? buffer->data : "";
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

bool text_print(char *to, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(to, size, format, arguments);
    va_end(arguments);
    return length >= 0 && (size_t)length < size;
}

bool text_is_utf8(const char *text)
{
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        uint32_t point = *at++;
        if (point < 0x80)
            continue;
        if (point < 0xc0 || point >= 0xf8)
            return false;
        int more = 1 + (point >= 0xe0) + (point >= 0xf0);
        point &= 0x3fu >> more;
        for (int i = 0; i < more; i++, at++) {
            if ((*at & 0xc0) != 0x80)
                return false;
            point = point << 6 | (*at & 0x3f);
        }
        if (point < least[more] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff))
            return false;
    }
    return true;
}
