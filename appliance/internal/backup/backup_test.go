package backup

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t testing.TB, objects []Object, entries []Entry) []byte {
	t.Helper()
	var file bytes.Buffer
	w, err := NewWriter(&file, &Manifest{Name: "web", Spec: []byte(`{}`), Vault: len(entries) > 0})
	must(t, err)
	for _, o := range objects {
		must(t, w.Object(o))
	}
	for _, e := range entries {
		must(t, w.Entry(e))
	}
	must(t, w.Close())
	return file.Bytes()
}

func small(t testing.TB) []byte {
	return write(t, []Object{{Key: "/a", Value: []byte("one")}, {Key: "/b", Lease: 60}}, []Entry{{Parent: "/", Path: "/core/", Key: "keyring", Value: []byte{0}}})
}

func noise(size int) []byte {
	data := make([]byte, size)
	rand.Read(data)
	return data
}

// pack returns a file with a good checksum around any frames.
func pack(t testing.TB, frames []byte) []byte {
	packer, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithWindowSize(window))
	must(t, err)
	file := packer.EncodeAll(frames, []byte(magic+"1\n"))
	sum := sha256.Sum256(file)
	return append(file, sum[:]...)
}

func refused(t *testing.T, what string, err error, words string) {
	t.Helper()
	if !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), words) {
		t.Errorf("%s gives %v, want a refusal with %q", what, err, words)
	}
}

func verify(file []byte) error {
	_, _, err := Verify(bytes.NewReader(file))
	return err
}

func TestWhatIsWrittenIsRead(t *testing.T) {
	objects := []Object{{Key: "/a", Value: noise(3 * window)}, {Key: "/b'; --", Value: []byte{}, Lease: 3600}, {Key: "/é", Value: noise(1)}}
	entries := []Entry{{Parent: "/", Path: "/b/", Key: "k", Value: noise(100)}, {Parent: "", Path: "/", Key: "null"}}
	file := write(t, objects, entries)
	r, err := NewReader(iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(file))))
	must(t, err)
	for i := range len(objects) + 1 {
		got, err := r.Object()
		if must(t, err); (got == nil) != (i == len(objects)) || got != nil && !reflect.DeepEqual(*got, objects[i]) {
			t.Fatalf("object %d differs", i)
		}
	}
	for i := range len(entries) + 1 {
		got, err := r.Entry()
		if must(t, err); (got == nil) != (i == len(entries)) || got != nil && !reflect.DeepEqual(*got, entries[i]) {
			t.Fatalf("entry %d is %v", i, got)
		}
	}
	var copied bytes.Buffer
	if must(t, Copy(&copied, bytes.NewReader(file))); !bytes.Equal(copied.Bytes(), file) {
		t.Error("the copy differs")
	}
}

// The file was written by the first release with backups, and must stay readable.
func TestFormatOne(t *testing.T) {
	file, err := os.ReadFile("testdata/format1.berth")
	must(t, err)
	r, err := NewReader(bytes.NewReader(file))
	must(t, err)
	first, err := r.Object()
	if must(t, errors.Join(err, verify(file))); r.Manifest.Name != "web" || first.Key != "/a" || string(first.Value) != "one" {
		t.Errorf("it holds %+v and %+v", r.Manifest, first)
	}
}

func TestEveryCutAndChangeIsRefused(t *testing.T) {
	file := small(t)
	for at := range file {
		changed := slices.Clone(file)
		changed[at] ^= 1
		for what, bad := range map[string][]byte{"a cut": file[:at], "a change": changed} {
			refused(t, fmt.Sprint(what, " at ", at), verify(bad), "")
			refused(t, fmt.Sprint("copying ", what, " at ", at), Copy(io.Discard, bytes.NewReader(bad)), "")
		}
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	const manifest = "M\x00\x00\x00\x02{}"
	must(t, verify(pack(t, []byte(manifest))))
	for _, c := range []struct {
		what  string
		file  []byte
		words string
	}{
		{"nothing", nil, "empty"},
		{"a manifest of Kubernetes", []byte("apiVersion: v1\nkind: List\nitems: []\n"), "not a Berth backup"},
		{"a newer format", []byte(magic + "12\nanything"), "format 12"},
		{"more after the end", append(small(t), 0), "cut or changed"},
		{"keys out of order", write(t, []Object{{Key: "/b"}, {Key: "/a"}}, nil), "cut or changed"},
		{"a key twice", write(t, []Object{{Key: "/a"}, {Key: "/a"}}, nil), "cut or changed"},
		{"the store's own key", write(t, []Object{{Key: "compact_rev_key"}}, nil), "cut or changed"},
		{"a key that is no text", write(t, []Object{{Key: "/\xff"}}, nil), "cut or changed"},
		{"no manifest", pack(t, nil), "cut or changed"},
		{"an unknown frame", pack(t, []byte(manifest+"X\x00\x00\x00\x00")), "cut or changed"},
		{"a frame of 4 GiB", pack(t, []byte(manifest+"O\xff\xff\xff\xff")), "cut or changed"},
	} {
		refused(t, c.what, verify(c.file), c.words)
	}
	broken := errors.New("the line is down")
	if _, _, err := Verify(io.MultiReader(bytes.NewReader(small(t)[:80]), iotest.ErrReader(broken))); !errors.Is(err, broken) {
		t.Errorf("a failure to read gives %v", err)
	}
}

func TestEncryption(t *testing.T) {
	key, err := age.GenerateX25519Identity()
	must(t, err)
	other, err := age.GenerateX25519Identity()
	must(t, err)
	save := func(text string) string {
		path := filepath.Join(t.TempDir(), "keys")
		must(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	recipients, err := ReadRecipients(save("\ufeff" + key.Recipient().String() + " \r\n\r\n"))
	must(t, err)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("# created: today\r\n" + key.String() + "\r\n")
	must(t, err)
	identities, err := ReadIdentities(save(wide))
	must(t, err)

	plain := write(t, []Object{{Key: "/a", Value: noise(200 << 10)}}, nil)
	var sealed bytes.Buffer
	must(t, Encrypt(recipients, func(to io.Writer) error { return Copy(to, bytes.NewReader(plain)) })(&sealed))
	open := func(file []byte, identities ...age.Identity) error {
		opened, err := Decrypt(bytes.NewReader(file), identities)
		if err == nil {
			_, _, err = Verify(opened)
		}
		return err
	}
	must(t, errors.Join(open(sealed.Bytes(), identities...), open(plain, identities...)))
	refused(t, "no key", open(sealed.Bytes()), "--identity")
	refused(t, "another key", open(sealed.Bytes(), other), "another key")
	for _, length := range []int{40, 1000, sealed.Len() - 1} {
		refused(t, fmt.Sprint("a cut at ", length), open(sealed.Bytes()[:length], key), "cut or changed")
	}

	_, errFlag := Recipients([]string{key.String()})
	_, errFile := ReadRecipients(save(key.String()))
	for _, err := range []error{errFlag, errFile} {
		if err == nil || strings.Contains(err.Error(), key.String()[16:]) {
			t.Errorf("a secret key as a recipient gives %v", err)
		}
	}
}

func TestAFailedWriteLeavesTheEarlierFile(t *testing.T) {
	dir, broken := t.TempDir(), errors.New("broken off")
	path := filepath.Join(dir, "web.berth")
	writing := func(text string, result error) func(io.Writer) error {
		return func(to io.Writer) error {
			_, err := io.WriteString(to, text)
			return errors.Join(err, result)
		}
	}
	must(t, WriteFile(path, writing("earlier", nil)))
	err := WriteFile(path, writing("half", broken))
	text, _ := os.ReadFile(path)
	if entries, _ := os.ReadDir(dir); !errors.Is(err, broken) || string(text) != "earlier" || len(entries) != 1 {
		t.Errorf("it gives %v, and leaves %q among %v", err, text, entries)
	}
}

func TestSeries(t *testing.T) {
	now := time.Now()
	for name, want := range map[string]bool{
		FileName("daily", now, false): true, FileName("daily", now, true): true,
		IndexName("daily", now, false): true, IndexName("daily", now, true): true, "daily.chunks": false,
		FileName("daily-2", now, false): false, FileName("daily", now, false) + ".keep": false, "daily-notes.berth": false,
	} {
		if InSeries("daily", name) != want {
			t.Errorf("%s in the series daily: want %t", name, want)
		}
	}
}

// FuzzVerify takes its input both as a file and as the frames of one whose checksum is right.
func FuzzVerify(f *testing.F) {
	f.Add(small(f))
	f.Add([]byte("M\x00\x00\x00\x0e{\"vault\":true}O\x00\x00\x00\x06\x83\x62/a\x40\x00V\x00\x00\x00\x05\x84\x60\x60\x60\x40"))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, file := range [][]byte{data, pack(t, data)} {
			if err := verify(file); err == nil {
				must(t, Copy(io.Discard, bytes.NewReader(file)))
			} else if !errors.Is(err, ErrInvalid) {
				t.Errorf("the error %v does not blame the file", err)
			}
		}
	})
}
