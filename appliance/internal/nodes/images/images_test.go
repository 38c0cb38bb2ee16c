//go:build linux

package images

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/components/oci"
)

func archive(t testing.TB, name, program string) []byte {
	var file bytes.Buffer
	if err := oci.Write(&file, name, "amd64", []byte(program)); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

// pack takes names and contents in turn.
func pack(files ...string) []byte {
	var file bytes.Buffer
	writer := tar.NewWriter(&file)
	for i := 0; i < len(files); i += 2 {
		_ = writer.WriteHeader(&tar.Header{Name: files[i], Size: int64(len(files[i+1]))})
		_, _ = writer.Write([]byte(files[i+1]))
	}
	_ = writer.Close()
	return file.Bytes()
}

func layout(annotations string) []byte {
	sum := strings.Repeat("ab", 32)
	return pack("oci-layout", "{}", "blobs/sha256/"+sum, "{}", "./index.json", fmt.Sprintf(`{"manifests":[{"digest":"sha256:%s","annotations":{%s}}]}`, sum, annotations))
}

func TestStore(t *testing.T) {
	s := &Store{Dir: t.TempDir()}
	expect := func(want string) {
		t.Helper()
		all, err := s.List()
		var names []string
		for _, image := range all {
			if info, missing := os.Stat(s.Path(image.SHA256)); missing != nil || info.Size() != image.Size {
				t.Errorf("the file of %v is not whole", image.Names)
			}
			names = append(names, image.Names...)
		}
		if files, _ := os.ReadDir(s.Dir); err != nil || strings.Join(names, " ") != want || len(files) != len(all)+1 {
			t.Errorf("the store has %v in %d files (%v), want %s", names, len(files), err, want)
		}
	}
	first := archive(t, "a.test/one:1", "old")
	for _, file := range [][]byte{first, layout(`"io.containerd.image.name":"a.test/two:1"`), archive(t, "a.test/one:1", "new"), first, first} {
		if _, err := s.Add(bytes.NewReader(file), Options{}); err != nil {
			t.Fatal(err)
		}
	}
	expect("a.test/two:1 a.test/one:1")

	for want, file := range map[string][]byte{
		"read it as tar": []byte(strings.Repeat("not an archive ", 100)), "docker save": nil, "unexpected EOF": first[:600],
		"it lacks": pack("manifest.json", `[{"Config":"gone.json","RepoTags":["a:1"]}]`), "read its manifest.json": pack("manifest.json", "{"),
		"expected 1 to 64 names": layout(`"org.opencontainers.image.ref.name":"latest"`),
	} {
		if _, err := s.Add(bytes.NewReader(file), Options{}); !errors.Is(err, ErrRefused) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	expect("a.test/two:1 a.test/one:1")

	if err := s.Remove("a.test/two:1"); err != nil || !errors.Is(s.Remove("a.test/two:1"), ErrNotFound) {
		t.Errorf("removing an image gives %v", err)
	}
	expect("a.test/one:1")
	for i := range maxArchives {
		_, err := s.Add(bytes.NewReader(layout(fmt.Sprintf(`"io.containerd.image.name":"a.test/n:%d"`, i))), Options{})
		if over := i == maxArchives-1; errors.Is(err, ErrRefused) != over {
			t.Fatalf("archive %d gives %v", i+2, err)
		}
	}

	if err := os.WriteFile(s.indexFile(), []byte(`{"format":2}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := s.Add(bytes.NewReader(first), Options{}); err == nil || !strings.Contains(err.Error(), "newer format") {
		t.Errorf("a newer store gives %v", err)
	}
}

func FuzzNames(f *testing.F) {
	f.Add(archive(f, "a.test/one:1", "program"))
	f.Add(layout(`"io.containerd.image.name":"a.test/two:1"`))
	f.Fuzz(func(t *testing.T, file []byte) {
		if found, err := oci.Copy(io.Discard, bytes.NewReader(file), ""); (err == nil) == (len(found.Names) == 0) || err != nil && !errors.Is(err, oci.ErrArchive) {
			t.Errorf("got %v and %v", found, err)
		}
	})
}
