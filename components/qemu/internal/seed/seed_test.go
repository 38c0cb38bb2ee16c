package seed

import (
	"bytes"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// No user data is changed, and no role is more than a host name.
func FuzzRender(f *testing.F) {
	f.Add("vm1", []byte("#cloud-config\nruncmd: [a]\n"))
	f.Add("x\npublic-keys: [evil]", []byte("\ufeff#cloud-config\r\n"))
	f.Add("../"+strings.Repeat("a", 62)+" b", []byte("\x1f\x8b\x00"))
	f.Add("", []byte{})
	dnsLabel := regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
	f.Fuzz(func(t *testing.T, role string, userData []byte) {
		files, err := Seed{InstanceID: "007", Hostname: role, UserData: userData}.Render()
		if err != nil || !bytes.Equal(files["user-data"], userData) {
			t.Fatalf("the user data is %q (%v)", files["user-data"], err)
		}
		var meta map[string]any
		err = yaml.Unmarshal(files["meta-data"], &meta)
		if name, _ := meta["local-hostname"].(string); err != nil || len(meta) != 2 || meta["instance-id"] != "007" || !dnsLabel.MatchString(name) {
			t.Errorf("the meta data is %s (%v)", files["meta-data"], err)
		}
	})
}

func TestOnlyRootReadsTheSecret(t *testing.T) {
	var holders []string
	for _, file := range (Seed{Secret: "SECRET"}).own() {
		if bytes.Contains(file.Content, []byte("SECRET")) {
			holders = append(holders, file.Mode.String())
		}
	}
	if len(holders) != 1 || holders[0] != "-rw-------" {
		t.Errorf("the secret is in files of the modes %v", holders)
	}
}

func TestUncleanPathsAreRefused(t *testing.T) {
	for _, path := range []string{"", "/", "etc/x", "/etc/../x", "/etc/", "/a\x00b"} {
		if _, err := (Seed{Files: []File{{Path: path}}}).Render(); err == nil {
			t.Errorf("%q was accepted", path)
		}
	}
}
