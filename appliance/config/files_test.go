package config_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
)

func readFiles(items ...string) (config.Document, error) {
	reader := config.Reader{Fetch: func(address string) ([]byte, error) { return []byte("from " + address), nil }}
	return reader.ReadDocument([]byte(header + "write_files:\n- " + strings.Join(items, "\n- ")))
}

func TestWriteFiles(t *testing.T) {
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	doc, err := readFiles(
		"path: /etc/berth/plain.pem\n  permissions: 0644\n  owner: root:root\n  content: |\n    one\n    secret",
		`{path: /etc/berth/plain.pem, append: true, content: more}`,
		`{path: etc/berth/keys//b64, encoding: Base64, content: `+encode("\x00\x01")+`}`,
		`{path: /etc/berth/packed, encoding: gz+b64, content: `+encode(configtest.Gzip("packed"))+`}`,
		`{path: /etc/berth/binary, encoding: gzip, content: !!binary `+encode(configtest.Gzip("binary"))+`}`,
		`{path: /etc/berth/fetched, source: {uri: "https://example.org/ca"}}`,
		`{path: /etc/berth/empty}`,
		`{path: /etc/berth/../passwd, content: root}`,
		`{path: /etc/motd, encoding: rot13, content: {a: b}}`)
	configtest.Must(t, err)
	const want = `map["binary":"binary" "empty":"" "fetched":"from https://example.org/ca" "keys/b64":"\x00\x01" "packed":"packed" "plain.pem":"one\nsecret\nmore"]`
	if got := fmt.Sprintf("%q", doc.Files); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	configtest.WantMessages(t, doc.Warnings, `"/etc/berth/../passwd" is ignored: Berth writes only below /etc/berth`, `"/etc/motd" is ignored`)
	if stored, err := json.Marshal(doc); err != nil || string(stored) != "{}" {
		t.Errorf("the daemon would be sent %s (%v)", stored, err)
	}
}

func TestBadFiles(t *testing.T) {
	bomb := base64.StdEncoding.EncodeToString([]byte(configtest.Gzip(strings.Repeat("x", 3<<20))))
	for want, items := range map[string][]string{
		"line 3: write_files: /etc/berth/a: its content is not base64": {`{path: /etc/berth/a, encoding: b64, content: "a secret!"}`},
		"is not gzip":           {`{path: /etc/berth/a, encoding: gzip, content: a}`},
		`"rot13" is not known`:  {`{path: /etc/berth/a, encoding: rot13, content: a}`},
		"expected text":         {`{path: /etc/berth/a, content: {a: b}}`},
		`known key is "content`: {`{path: /etc/berth/a, contents: a}`},
		"sends no headers":      {`{path: /etc/berth/a, source: {uri: "https://example.org", headers: {a: b}}}`},
		"the other's directory": {`{path: /etc/berth/a/b}`, `{path: /etc/berth/a}`},
		"4 MiB together":        {`{path: /etc/berth/a, encoding: gz+b64, content: ` + bomb + `}`, `{path: /etc/berth/b, encoding: gz+b64, content: ` + bomb + `}`},
	} {
		_, err := readFiles(items...)
		if configtest.WantError(t, err, want); err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("the error quotes the file: %v", err)
		}
	}
}
