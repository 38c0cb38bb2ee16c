package backup

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
)

type diskInMemory []byte

func (d diskInMemory) WriteAt(data []byte, offset int64) (int, error) {
	if offset < 0 || offset > int64(len(d)-len(data)) {
		return 0, errDamaged
	}
	return copy(d[offset:], data), nil
}

func applianceSample(t testing.TB) []byte {
	var file bytes.Buffer
	err := WriteAppliance(&file, ApplianceManifest{Appliance: "0a0b0c0d", Ports: config.PortRange{First: 20000, Last: 23999}}, func(to io.Writer) error {
		w, err := NewSectionWriter(to)
		return errors.Join(err,
			w.Add(Section{Instance: "one"}, nil),
			w.AddStore("store", 7, func(visit func(Object) error) error {
				return errors.Join(visit(Object{Key: "/a"}), visit(Object{Key: "/b", Value: make([]byte, 3*ChunkSize)}))
			}),
			w.AddVolume(Disk{Volume{Name: "data"}, func(visit func(int64, []byte) error) error {
				return visit(ChunkSize, bytes.Repeat([]byte("x"), ChunkSize))
			}}),
			w.Add(Section{Table: "unread"}, func(to io.Writer) error { return errOf(io.WriteString(to, "rows")) }))
	})
	if err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func errOf(_ int, err error) error { return err }

// readAppliance returns a word for each thing in a file.
func readAppliance(file []byte) (words []string, err error) {
	r, err := OpenAppliance(bytes.NewReader(file))
	if err != nil {
		return nil, err
	}
	for words = []string{r.Manifest.Appliance}; ; {
		section, err := r.Next()
		switch {
		case section == nil:
			return words, err
		case section.Revision != nil:
			for next, o := r.Objects(), new(Object); o != nil; {
				if o, err = next(); o != nil {
					words = append(words, o.Key)
				}
			}
		case section.Volume != nil:
			disk := make(diskInMemory, 2*ChunkSize)
			err = r.Fill(disk)
			words = append(words, string(disk[ChunkSize:][:1]))
		default:
			words = append(words, section.Instance+section.Table)
		}
		if err != nil {
			return nil, err
		}
	}
}

// FuzzAppliance checks that only the file which was written is read to its end.
func FuzzAppliance(f *testing.F) {
	whole := applianceSample(f)
	f.Add(whole)
	for at := 0; at < len(whole); at += 1 + len(whole)/40 {
		changed := bytes.Clone(whole)
		changed[at] ^= 1
		f.Add(changed)
		f.Add(whole[:at])
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		words, err := readAppliance(file)
		if got := strings.Join(words, " "); bytes.Equal(file, whole) && (err != nil || got != "0a0b0c0d one /a /b x unread") {
			t.Errorf("got %q, %v", got, err)
		} else if !bytes.Equal(file, whole) && !errors.Is(err, ErrInvalid) {
			t.Errorf("a changed file gives %q, %v", got, err)
		}
	})
}
