package config_test

import (
	"fmt"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

func TestBackups(t *testing.T) {
	key, err := age.GenerateX25519Identity()
	configtest.Must(t, err)
	const bucket = "endpoint: 'https://s3.example.org/', bucket: backups"
	recipients := fmt.Sprintf("recipients: [%s]", key.Recipient())
	parse := func(rest string) (*config.Config, error) {
		return config.Parse([]byte("backups: [{name: daily, every: 24h, " + rest + "}]"))
	}
	cfg, err := parse(recipients + ", s3: {" + bucket + ", prefix: /a/b/, accessKey: me, secretKey: hush}")
	configtest.Must(t, err)
	if shown, b := cfg.Redacted().Backups[0], cfg.Backups[0]; shown.S3.SecretKey == "hush" || b.S3.SecretKey != "hush" || b.Keep != 7 || b.S3.Prefix != "a/b" {
		t.Errorf("the schedule is %+v, and is shown as %+v", b, shown)
	}
	for rest, want := range map[string]string{
		"keep: 3":                          "either directory or s3",
		"directory: backups":               "absolute",
		"directory: /b, keep: -1":          "1 to 10000",
		"directory: /b, clusters: [Web]":   "not a cluster name",
		"directory: /b}, {name: daily":     "listed twice",
		"directory: /b}, {name: other":     "every",
		"directory: /b}, {name: ../a":      "lowercase",
		"s3: {" + bucket + "}":             "needs an age public key",
		recipients + ", s3: {bucket: abc}": "endpoint",
		recipients + ", s3: {endpoint: 'https://s3.example.org/backups'}": "only the server",
		recipients + ", s3: {" + bucket + ", accessKey: me}":              "or credentialsFile",
		"directory: /b, recipients: [" + key.String() + "]":               "starts with age1",
	} {
		_, err := parse(rest)
		if configtest.WantError(t, err, want); err != nil && strings.Contains(err.Error(), key.String()) {
			t.Errorf("the error quotes a secret key: %v", err)
		}
	}
}
