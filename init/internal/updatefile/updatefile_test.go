package updatefile

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/init/internal/signature/signaturetest"
)

// contents is all that an update hands over.
type contents struct {
	release                  release.Release
	hash, kernel, root, tree string
}

func sample() contents {
	return contents{
		release.Release{Version: "next", Architecture: "amd64", PostgreSQL: 17, Kubernetes: []string{"1.34.3"}, Formats: map[string]int{"a": 2}},
		strings.Repeat("ab", 32), "a kernel", strings.Repeat("a root ", 100), "a tree",
	}
}

func packed(t testing.TB, c contents, key signaturetest.Key) []byte {
	var file bytes.Buffer
	parts := Parts{section([]byte(c.kernel)), section([]byte(c.root)), section([]byte(c.tree))}
	configtest.Must(t, Write(&file, c.release, c.hash, parts, key.Signer(Namespace)))
	return file.Bytes()
}

type memory struct{ bytes.Buffer }

func (m *memory) ReadAt(p []byte, at int64) (int, error) {
	return bytes.NewReader(m.Bytes()).ReadAt(p, at)
}

func unpack(from io.Reader, key signaturetest.Key) (contents, error) {
	file, err := Open(from, []string{key.Public})
	if err != nil {
		return contents{}, err
	}
	parts, err := file.Receive(&memory{}, func(_, _ int64) {})
	if err != nil {
		return contents{}, err
	}
	text := func(part io.Reader) string {
		data, readErr := io.ReadAll(part)
		err = errors.Join(err, readErr)
		return string(data)
	}
	c := contents{file.Release, file.RootHash, text(parts.Kernel), text(parts.Root), text(parts.Verity)}
	return c, err
}

func TestRoundTrip(t *testing.T) {
	key, want := signaturetest.NewKey(t, "ed25519"), sample()
	want.root = strings.Repeat(want.root, 4000) // several chunks
	file := packed(t, want, key)
	if got, err := unpack(iotest.HalfReader(bytes.NewReader(file)), key); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the update did not come back as it was written: %v", err)
	}
	const names = "berth-update.json\nberth-update.json.sig\nkernel.efi\nroot.erofs\nroot.verity\n"
	if got := configtest.Run(t, "tar", "-tf", configtest.Save(t, "update", file)); got != names {
		t.Errorf("tar lists %q, want %q", got, names)
	}
}

func TestEveryCutIsRefused(t *testing.T) {
	key := signaturetest.NewKey(t, "ed25519")
	file := packed(t, sample(), key)
	for size := range bytes.LastIndex(file, []byte(sample().tree)) + len(sample().tree) {
		want := "cut short"
		if size < 512 {
			want = "not a Berth update"
		}
		_, err := unpack(bytes.NewReader(file[:size]), key)
		configtest.WantError(t, err, want)
	}
}

// Padding is not signed, so a change may pass, but only if it changes nothing that is handed over.
func refusedOrIntact(t *testing.T, file []byte, key signaturetest.Key) {
	if got, err := unpack(bytes.NewReader(file), key); err == nil && !reflect.DeepEqual(got, sample()) {
		t.Fatalf("got %+v, which nobody signed", got)
	}
}

func TestNoChangedByteGetsThrough(t *testing.T) {
	key := signaturetest.NewKey(t, "ed25519")
	file := packed(t, sample(), key)
	for at := range file {
		file[at] ^= 1
		refusedOrIntact(t, file, key)
		file[at] ^= 1
	}
}

func FuzzUnpack(f *testing.F) {
	key := signaturetest.NewKey(f, "ed25519")
	file := packed(f, sample(), key)
	// Each worker has a key of its own, so the input is laid over its own file.
	f.Add(uint16(0), file[:512])
	f.Add(uint16(512), []byte(`{"format": 1, "root": {"size": -1}}`))
	f.Fuzz(func(t *testing.T, at uint16, patch []byte) {
		changed := bytes.Clone(file)
		copy(changed[int(at)%len(file):], patch)
		refusedOrIntact(t, changed, key)
	})
}

func TestRefusals(t *testing.T) {
	key := signaturetest.NewKey(t, "ed25519")
	good := string(packed(t, sample(), key))
	signedManifest := func(text, namespace string) string {
		signed, err := key.Signer(namespace)([]byte(text))
		configtest.Must(t, err)
		var file bytes.Buffer
		archive := tar.NewWriter(&file)
		for _, member := range [][2]string{{manifestName, text}, {signatureName, string(signed)}} {
			configtest.Must(t, archive.WriteHeader(&tar.Header{Name: member[0], Size: int64(len(member[1]))}))
			_, err := io.WriteString(archive, member[1])
			configtest.Must(t, err)
		}
		return file.String()
	}
	for _, c := range []struct{ file, want string }{
		{"<html>Sign in</html>", "not a Berth update"},
		{configtest.Gzip(good), "not a Berth update"},
		{string(packed(t, sample(), signaturetest.NewKey(t, "ed25519"))), "add this one to updateKeys"},
		{strings.Replace(good, `"next"`, `"last"`, 1), "changed after it was signed"},
		{strings.Replace(good, "a root", "a boot", 1), "changed after it was signed"},
		{signedManifest(`{"format": 2, "kernel": "another shape"}`, Namespace), "has format 2"},
		{signedManifest(`{"format": 1, "kernel": {"size": -1}}`, Namespace), "manifest is not valid"},
		{signedManifest(`{"format": 1}`, "berth-seed"), `signed for "berth-seed"`},
	} {
		_, err := unpack(strings.NewReader(c.file), key)
		configtest.WantError(t, err, c.want)
	}
}
