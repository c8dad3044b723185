/* XML is untrusted, so only UTF-8 without a DTD is read. Names are matched without their namespace. */
#ifndef S3_XML_H
#define S3_XML_H

#include <libxml/tree.h>

#include "base/buffer.h"

#define XML_UNEXPECTED "the reply is not the XML that S3 sends"

/* Returns the root element, or NULL unless the document is well formed and its root has this name. */
xmlNode *xml_parse(const char *data, size_t size, const char *root);
void xml_free(xmlNode *root);

/* The getters take NULL, and return it where there is nothing. */
const xmlNode *xml_child(const xmlNode *parent, const char *name);
/* Returns the next sibling of the same name. */
const xmlNode *xml_next(const xmlNode *node);
/* Returns the text of a child that holds nothing else. */
const char *xml_text(const xmlNode *parent, const char *name);

/* Appends <name>text</name>, escaped. */
void xml_write(struct buffer *to, const char *name, const char *text);

#endif
