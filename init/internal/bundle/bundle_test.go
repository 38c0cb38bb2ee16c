//go:build linux

package bundle

import (
	"strings"
	"testing"
)

func TestRedaction(t *testing.T) {
	redact := redactor()
	for _, text := range []string{
		"-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY----- kept",
		"kept -----BEGIN PRIVATE KEY-----\nhunter2",
		"ds=nocloud;s=https://me:hunter2@kept/",
		"postgres://me:p@hunter2@kept/db",
		`url="https://kept/user-data?sig=hunter2"`,
		"Authorization: Bearer hunter2hunter2hunter2 kept",
		"host=kept password=hunter2",
		`{"token": "hunter2", "kept": 1}`,
		`error="bad secret=\"hunter2\"" kept`,
		"kept eyJhbGciOi.hunter2.c2ln",
	} {
		if got := string(redact([]byte(text))); strings.Contains(got, "hunter2") || !strings.Contains(got, "kept") {
			t.Errorf("%q became %q", text, got)
		}
	}
	const harmless = `msg="the token has expired" url=https://192.0.2.7:20001/readyz`
	if got := string(redact([]byte(harmless))); got != harmless {
		t.Errorf("%q became %q", harmless, got)
	}
}
