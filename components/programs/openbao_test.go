//go:build linux

package programs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOpenBaoIsFetchedOnceAndOnlyAsPinned(t *testing.T) {
	cache, published := Cache(t.TempDir()), publishArchive(t, "LICENSE", "bao")
	other := Archive{URL: publishArchive(t, "bao").URL, SHA256: published.SHA256}
	if _, err := cache.FetchOpenBao(t.Context(), other, nil); !strings.Contains(fmt.Sprint(err), "has sha256") {
		t.Errorf("another archive gives %v", err)
	}
	if path, err := cache.FindOpenBao(""); !errors.Is(err, ErrMissing) {
		t.Errorf("%q is found: %v", path, err)
	}
	path, err := cache.FetchOpenBao(t.Context(), published, nil)
	if text, _ := os.ReadFile(path); err != nil || string(text) != "bao" {
		t.Fatalf("%s holds %q after %v", path, text, err)
	}
	if again, err := cache.OpenBao(t.Context(), "", nil); again != path || err != nil {
		t.Errorf("the second time gives %s, %v", again, err)
	}
}

// The image is filled by FetchOpenBao, on machines where the tests have put Vault on the PATH.
func TestTheHostsOpenBaoRunsAndIsNeverTakenForTheRelease(t *testing.T) {
	cache, published, own := Cache(t.TempDir()), publishArchive(t, "bao"), filepath.Join(t.TempDir(), bao)
	t.Setenv("PATH", filepath.Dir(own))
	if err := errors.Join(os.WriteFile(own, nil, 0o755), os.Chmod(own, 0o755)); err != nil {
		t.Fatal(err)
	}
	if path, err := cache.FetchOpenBao(t.Context(), published, nil); path != openBao().path(string(cache)) {
		t.Errorf("the release is %q: %v", path, err)
	}
	if path, err := cache.OpenBao(t.Context(), "", nil); path != own {
		t.Errorf("the program to run is %q: %v", path, err)
	}
	if _, err := cache.OpenBao(t.Context(), own+"-gone", nil); !strings.Contains(fmt.Sprint(err), "vault.program") {
		t.Errorf("a configured program that is not there gives %v", err)
	}
}
