//go:build linux

package programs

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// publishArchive serves a tar.gz whose files each hold their own name.
func publishArchive(t *testing.T, names ...string) Archive {
	t.Setenv("PATH", "") // no dumbpipe
	var packed bytes.Buffer
	compressed := gzip.NewWriter(&packed)
	files := tar.NewWriter(compressed)
	var err error
	for _, name := range names {
		err = errors.Join(err, files.WriteHeader(&tar.Header{Name: name, Size: int64(len(name))}))
		_, errWrite := files.Write([]byte(name))
		err = errors.Join(err, errWrite)
	}
	if err := errors.Join(err, files.Close(), compressed.Close()); err != nil {
		t.Fatal(err)
	}
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(packed.Bytes()) }))
	t.Cleanup(site.Close)
	return Archive{URL: site.URL, SHA256: fmt.Sprintf("%x", sha256.Sum256(packed.Bytes()))}
}

func TestDumbpipeIsFetchedOnce(t *testing.T) {
	cache := Cache(t.TempDir())
	path, err := cache.installDumbpipe(t.Context(), "", publishArchive(t, "./doc/dumbpipe", "./dumbpipe"), nil)
	if text, _ := os.ReadFile(path); err != nil || string(text) != "./dumbpipe" {
		t.Fatalf("%s holds %q after %v", path, text, err)
	}
	if again, err := cache.installDumbpipe(t.Context(), "", Archive{}, nil); again != path || err != nil {
		t.Errorf("with nothing to fetch, a second install gives %s, %v", again, err)
	}
	if checked, err := VerifySums(filepath.Dir(path)); !checked || err != nil {
		t.Errorf("the checksums give %v, %v", checked, err)
	}
}

func TestAnotherArchiveLeavesNoDumbpipe(t *testing.T) {
	cache, empty := Cache(t.TempDir()), publishArchive(t, "README")
	for want, from := range map[string]Archive{
		"has sha256": {URL: publishArchive(t, "./dumbpipe").URL, SHA256: empty.SHA256}, "holds no dumbpipe": empty, "publishes no build": {},
	} {
		if _, err := cache.installDumbpipe(t.Context(), "", from, nil); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if path, err := cache.FindDumbpipe(""); !errors.Is(err, ErrMissing) {
			t.Errorf("%q is found: %v", path, err)
		}
	}
}

func TestOrderOfDumbpipes(t *testing.T) {
	cache, host, own := Cache(t.TempDir()), t.TempDir(), t.TempDir()
	t.Setenv("PATH", host)
	link := filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(filepath.Join(own, dumbpipe), link); err != nil {
		t.Fatal(err)
	}
	if _, err := cache.FindDumbpipe(link); errors.Is(err, ErrMissing) || !strings.Contains(fmt.Sprint(err), "market.dumbpipe names") {
		t.Errorf("a configured program that is not there gives %v", err)
	}
	for _, step := range []struct{ dir, configured string }{{host, ""}, {dumbpipeDir(string(cache)), ""}, {own, link}} {
		want := filepath.Join(step.dir, dumbpipe)
		if err := errors.Join(os.MkdirAll(step.dir, 0o755), os.WriteFile(want, nil, 0o755), os.Chmod(want, 0o755)); err != nil {
			t.Fatal(err)
		}
		if got, err := cache.FindDumbpipe(step.configured); got != want {
			t.Errorf("got %q, %v, want %s", got, err, want)
		}
	}
}

func TestTheImagesHaveTheSameDumbpipe(t *testing.T) {
	manifest, err := os.ReadFile("../../image/iroh/Cargo.toml")
	if want := fmt.Sprintf("dumbpipe = %q", "="+DumbpipeRelease); err != nil || !strings.Contains(string(manifest), want) {
		t.Errorf("Cargo.toml lacks %s: %v", want, err)
	}
}
