#include "s3/xml.h"

#include <libxml/parser.h>
#include <limits.h>
#include <string.h>

#include "base/fork.h"

/* Stores that keep a connection alive with whitespace put it before, after or between XML declarations. */
static const char *skip_preamble(const char *data, const char *end)
{
    for (;;) {
        size_t left = (size_t)(end - data);
        const char *close = left > 5 && memcmp(data, "<?xml", 5) == 0 ? memmem(data, left, "?>", 2) : NULL;
        if (close)
            data = close + 2;
        else if (left && (unsigned char)*data <= ' ')
            data++;
        else if (left >= 3 && memcmp(data, "\xef\xbb\xbf", 3) == 0)
            data += 3;
        else
            return data;
    }
}

static bool is_element(const xmlNode *node, const char *name)
{
    return node->type == XML_ELEMENT_NODE && strcmp((const char *)node->name, name) == 0;
}

xmlNode *xml_parse(const char *data, size_t size, const char *root)
{
    if (!size || size > INT_MAX || memchr(data, '\0', size) || memmem(data, size, "<!DOCTYPE", 9))
        return NULL;
    const char *end = data + size, *start = skip_preamble(data, end);
    /* Given this first byte and no NUL, libxml2 cannot detect an encoding that would hide a DTD. */
    if (start == end || *start != '<')
        return NULL;
    fork_block();
    xmlDoc *document =
        xmlReadMemory(start, (int)(end - start), NULL, NULL,
                      XML_PARSE_NONET | XML_PARSE_NOERROR | XML_PARSE_NOWARNING | XML_PARSE_NOCDATA);
    xmlNode *node = document ? xmlDocGetRootElement(document) : NULL;
    if (!node || !is_element(node, root)) {
        xmlFreeDoc(document);
        node = NULL;
    }
    fork_unblock();
    return node;
}

void xml_free(xmlNode *root)
{
    fork_block();
    xmlFreeDoc(root ? root->doc : NULL);
    fork_unblock();
}

static const xmlNode *find(const xmlNode *node, const char *name)
{
    while (node && !is_element(node, name))
        node = node->next;
    return node;
}

const xmlNode *xml_child(const xmlNode *parent, const char *name)
{
    return parent ? find(parent->children, name) : NULL;
}

const xmlNode *xml_next(const xmlNode *node)
{
    return node ? find(node->next, (const char *)node->name) : NULL;
}

const char *xml_text(const xmlNode *parent, const char *name)
{
    const xmlNode *node = xml_child(parent, name);
    if (!node)
        return NULL;
    const xmlNode *text = node->children;
    if (!text)
        return "";
    return text->type == XML_TEXT_NODE && !text->next ? (const char *)text->content : NULL;
}

void xml_write(struct buffer *to, const char *name, const char *text)
{
    buffer_print(to, "<%s>", name);
    for (; *text; text++) {
        const char *entity = *text == '&' ? "&amp;" : *text == '<' ? "&lt;" : *text == '>' ? "&gt;" : NULL;
        buffer_append(to, entity ? entity : text, entity ? strlen(entity) : 1);
    }
    buffer_print(to, "</%s>", name);
}
