/* An AWS config or credentials file, as far as the settings that it gives. Nothing is contacted or run. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"
#include "s3/credentials/parse.h"
#include "s3/settings.h"
#include "s3/text.h"

void fuzz_seeds(void)
{
    fuzz_seed_text("\xef\xbb\xbf# comment\r\n[default]\r\nregion = eu-west-1\r\nuse_fips_endpoint: true\r\n"
                   "use_dualstack_endpoint=true\ns3 =\n  addressing_style = virtual\n");
    fuzz_seed_text("[DEFAULT]\nregion=auto\n[profile \"train\"]\nservices = own\nca_bundle = ~/ca.pem\n"
                   "[services own]\ns3 =\n\tendpoint_url = https://store.invalid:9000/s3\n"
                   "sts =\n\tendpoint_url = http://[::1]\n");
    fuzz_seed_text("[train]\nendpoint_url = http://127.0.0.1:9000\nignore_configured_endpoint_urls = false\n"
                   "credential_process = get 'two words' \"a\\\"b\" c\\ d\nregion = one\n  continued\n");
}

static void look_up(const char *data, size_t size)
{
    s3ckpt_error error;
    struct profiles profiles = {0};
    if (ini_parse(&profiles.credentials, "credentials", data, size, &error) == S3CKPT_OK) {
        for (size_t i = 0; i < profiles.credentials.entries.count; i++) {
            const struct ini_entry *entry = &profiles.credentials.entries.items[i];
            REQUIRE(profile_exists(&profiles, entry->section));
            if (!entry->key)
                continue;
            struct setting setting =
                profile_get(&profiles, IN_EITHER, entry->section, entry->block, entry->key);
            REQUIRE(setting.value || entry->block || !*entry->value);
            if (setting_check_word(&setting, &error) == S3CKPT_OK && setting.value)
                REQUIRE(text_is_token(setting.value));
            struct buffer words = {0};
            if (!parse_command(&words, entry->value))
                REQUIRE(words.size && !words.data[words.size - 1]);
            buffer_free(&words);
        }
    }
    profiles_free(&profiles);
}

static void settle(int file, const char *profile)
{
    char variable[64];
    s3ckpt_error error;
    struct s3_settings settings;
    text_print(variable, sizeof variable, "AWS_CONFIG_FILE=/proc/self/fd/%d", file);
    char *environment[] = {variable, "HOME=/nonexistent", NULL};
    s3ckpt_status status =
        settings_load(&settings, &S3CKPT_S3_OPTIONS(.profile = profile), environment, &error);
    REQUIRE(status == S3CKPT_INVALID || (status == S3CKPT_OK && region_is_valid(settings.region)));
    settings_free(&settings);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    (void)text;
    look_up(data, size);
    int file = memfd_create("config", MFD_CLOEXEC);
    REQUIRE(file >= 0 && write(file, data, size) == (ssize_t)size);
    settle(file, NULL);
    settle(file, "train");
    close(file);
}
