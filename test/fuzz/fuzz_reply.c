/* What a store or a source of credentials answers: XML, JSON, and the values of headers. */
#include "fuzz.h"
#include "s3/credentials/parse.h"
#include "s3/reply.h"
#include "s3/text.h"

#define PREFIX "run/"
#define TIME "2026-01-02T03:04:05.678Z"
#define JSON_KEYS "\"AccessKeyId\":\"ID\",\"SecretAccessKey\":\"secret\",\"Expiration\":\"" TIME "\""

void fuzz_seeds(void)
{
    fuzz_seed_text("<?xml version=\"1.0\"?> <Error><Code>SlowDown</Code><Message>a &amp; secret</Message>"
                   "<RequestId>1</RequestId><Region>eu-west-1</Region></Error>");
    fuzz_seed_text(
        "\xef\xbb\xbf<ErrorResponse><Error><Code><![CDATA[Expired]]></Code></Error></ErrorResponse>");
    fuzz_seed_text("<ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">"
                   "<EncodingType>url</EncodingType><IsTruncated>true</IsTruncated>"
                   "<NextContinuationToken>t</NextContinuationToken><Contents><Key>run%2Fa+b</Key>"
                   "<Size>12</Size><LastModified>" TIME "</LastModified></Contents>"
                   "<CommonPrefixes><Prefix>run/1steps/</Prefix></CommonPrefixes></ListBucketResult>");
    fuzz_seed_text("<ListBucketResult><IsTruncated>false</IsTruncated><NextMarker>run/a</NextMarker>"
                   "</ListBucketResult>");
    fuzz_seed_text(
        "<ListMultipartUploadsResult><IsTruncated>true</IsTruncated><NextKeyMarker></NextKeyMarker>"
        "<NextUploadIdMarker>u</NextUploadIdMarker><Upload><Key>run/a</Key><UploadId>u</UploadId>"
        "<Initiated>" TIME "</Initiated></Upload></ListMultipartUploadsResult>");
    fuzz_seed_text("<ListPartsResult><IsTruncated>true</IsTruncated><NextPartNumberMarker>2"
                   "</NextPartNumberMarker><Part><LastModified>" TIME
                   "</LastModified></Part></ListPartsResult>");
    fuzz_seed_text("<DeleteResult><Error><Key>run/a</Key><Code>AccessDenied</Code></Error></DeleteResult>");
    fuzz_seed_text("<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ID</AccessKeyId>"
                   "<SecretAccessKey>secret</SecretAccessKey><SessionToken>t</SessionToken><Expiration>" TIME
                   "</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>");
    fuzz_seed_text("{\"Version\":1,\"SessionToken\":\"t\",\"Token\":\"t\"," JSON_KEYS "}");
    fuzz_seed_text("bytes 0-99/18446744073709551615");
    fuzz_seed_text("2026-01-02 03:04:05+05:30");
}

static void read_page(page_parser *parse, const char *data, size_t size)
{
    struct page page = {0};
    if (!parse(&page, PREFIX, data, size)) {
        REQUIRE(!page.truncated || page.next);
        for (size_t i = 0; i < page.items.count; i++) {
            const struct s3_item *item = &page.items.items[i];
            REQUIRE(parse == parse_parts || text_starts(item->key, PREFIX));
            REQUIRE((parse != parse_uploads || item->upload_id) && item->modified_ms >= 0);
        }
    }
    page_free(&page);
}

/* Keys go into headers as they are. */
static void check_keys(const struct keys *keys, const char *flaw)
{
    REQUIRE(flaw || (text_is_token(keys->id) && (!*keys->token || text_is_token(keys->token))));
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    struct error_reply error_reply;
    parse_error_reply(&error_reply, data, size);
    text_redact(error_reply.message, "secret");
    REQUIRE(!text_has_control(error_reply.message) && !strstr(error_reply.message, "secret"));

    page_parser *parsers[] = {parse_objects, parse_uploads, parse_parts, parse_undeleted};
    for (size_t i = 0; i < COUNT_OF(parsers); i++)
        read_page(parsers[i], data, size);

    struct keys keys;
    check_keys(&keys, parse_json_keys(&keys, true, data, size));
    check_keys(&keys, parse_json_keys(&keys, false, data, size));
    check_keys(&keys, parse_sts_keys(&keys, "AssumeRole", data, size));

    struct content_range range;
    if (parse_content_range(&range, text))
        REQUIRE(range.first <= range.last && range.last < range.total);
    text_time(text, &(int64_t){0});
}
