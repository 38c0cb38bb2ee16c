package report

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestAddress(t *testing.T) {
	for text, want := range map[string]string{
		"iroh://abc":                  "iroh://abc",
		"\ufeff iroh://abc\r\nmore\n": "iroh://abc",
		"":                            "",
		"\nlate":                      "",
		"two words":                   "",
		"\x1b[2J":                     "",
		"bücher":                      "",
		strings.Repeat("a", 2048+1):   "",
	} {
		if got, err := Address([]byte(text)); got != want || (err == nil) != (want != "") {
			t.Errorf("%.20q: got %q and %v, want %q", text, got, err, want)
		}
	}
}

// keygen returns a .pub file, and the key as OpenSSH itself describes it.
func keygen(t testing.TB, kind string) (string, HostKey) {
	path := filepath.Join(t.TempDir(), "key")
	if output, err := exec.Command("ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path).CombinedOutput(); err != nil {
		t.Fatalf("ssh-keygen: %v: %s", err, output)
	}
	line, errRead := os.ReadFile(path + ".pub")
	listed, errList := exec.Command("ssh-keygen", "-l", "-f", path).Output()
	if errRead != nil || errList != nil {
		t.Fatal(errRead, errList)
	}
	fields := strings.Fields(string(line))
	return string(line), HostKey{Type: fields[0], PublicKey: fields[1], Fingerprint: strings.Fields(string(listed))[1]}
}

func TestHostKeys(t *testing.T) {
	ecdsaLine, ecdsa := keygen(t, "ecdsa")
	firstLine, first := keygen(t, "ed25519")
	secondLine, _ := keygen(t, "ed25519")
	got, err := HostKeys([]byte(ecdsaLine + "ssh-future AAAA\n\n" + firstLine + secondLine))
	if want := []HostKey{ecdsa, first}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
	if got, err := HostKeys([]byte(ecdsaLine)); err == nil {
		t.Errorf("without an ed25519 key: %v", got)
	}
}

// What is accepted must read the same when it is sent again.
func FuzzReports(f *testing.F) {
	line, _ := keygen(f, "ed25519")
	f.Add([]byte(line))
	f.Add([]byte("iroh://abc\r\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		if address, err := Address(text); err == nil {
			if again, _ := Address([]byte(address)); again != address {
				t.Errorf("%q became %q", address, again)
			}
		}
		keys, _ := HostKeys(text)
		var lines string
		for _, key := range keys {
			lines += key.Type + " " + key.PublicKey + "\n"
		}
		if again, _ := HostKeys([]byte(lines)); !slices.Equal(again, keys) {
			t.Errorf("%v became %v", keys, again)
		}
	})
}
