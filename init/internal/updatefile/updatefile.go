// Package updatefile writes and reads the file that updates a machine. docs/image-reference.md describes the format.
//
// It is a tar archive: a manifest, its signature, and the three parts whose checksums the manifest lists. So a reader
// decides on a stream's first KiB whether the rest is worth fetching.
package updatefile

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/berth/berth/init/internal/release"
	"github.com/berth/berth/init/internal/signature"
)

const (
	// Namespace keeps an update's signature from standing for anything else.
	Namespace = "berth-update"

	format        = 1
	manifestName  = "berth-update.json"
	signatureName = manifestName + ".sig"
	maxText       = 1 << 20
	maxPart       = 1 << 40
)

// Manifest is the signed description of an update.
type Manifest struct {
	Format  int             `json:"format"`
	Release release.Release `json:"release"`
	// RootHash is the dm-verity hash that the kernel image asks for.
	RootHash string `json:"rootHash"`
	Kernel   Part   `json:"kernel"`
	Root     Part   `json:"root"`
	Verity   Part   `json:"verity"`
}

// Part describes one member of the archive.
type Part struct {
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
}

// Size is that of the parts together.
func (m Manifest) Size() int64 { return m.Kernel.Size + m.Root.Size + m.Verity.Size }

// Parts are an update's contents.
type Parts struct{ Kernel, Root, Verity *io.SectionReader }

type member struct {
	name string
	part *Part
	data **io.SectionReader
}

func members(m *Manifest, p *Parts) []member {
	return []member{{"kernel.efi", &m.Kernel, &p.Kernel}, {"root.erofs", &m.Root, &p.Root}, {"root.verity", &m.Verity, &p.Verity}}
}

// Write writes an update. Sign returns the armored signature of its argument.
func Write(to io.Writer, r release.Release, rootHash string, parts Parts, sign func([]byte) ([]byte, error)) error {
	m := Manifest{Format: format, Release: r, RootHash: rootHash}
	for _, member := range members(&m, &parts) {
		sum := sha256.New()
		size, err := io.Copy(sum, rewound(*member.data))
		if err != nil {
			return fmt.Errorf("read %s: %w", member.name, err)
		}
		*member.part = Part{Size: size, SHA256: hex.EncodeToString(sum.Sum(nil))}
	}
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	signed, err := sign(text)
	if err != nil {
		return fmt.Errorf("sign the update: %w", err)
	}
	archive := tar.NewWriter(to)
	add := func(name string, data *io.SectionReader) error {
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: data.Size()}); err != nil {
			return err
		}
		_, err := io.Copy(archive, rewound(data))
		return err
	}
	err = errors.Join(add(manifestName, section(text)), add(signatureName, section(signed)))
	for _, member := range members(&m, &parts) {
		if err == nil {
			err = add(member.name, *member.data)
		}
	}
	if err != nil {
		return fmt.Errorf("write the update: %w", err)
	}
	return archive.Close()
}

func rewound(s *io.SectionReader) io.Reader { return io.NewSectionReader(s, 0, s.Size()) }

func section(data []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
}

// A Reader is an update whose manifest is authentic, and whose parts are still to come.
type Reader struct {
	Manifest
	archive *tar.Reader
}

var (
	errCut     = errors.New("it is cut short: download or copy it again")
	errChanged = fmt.Errorf("%w: download or build it again", signature.ErrChanged)
)

// Open reads the manifest, and checks that one of the keys signed it.
func Open(from io.Reader, keys []string) (*Reader, error) {
	r := &Reader{archive: tar.NewReader(from)}
	if header, err := r.archive.Next(); err != nil || header.Name != manifestName {
		return nil, errors.New("it is not a Berth update: give the berth.update that `make update` builds, as it is")
	}
	text, err := io.ReadAll(io.LimitReader(r.archive, maxText))
	if err != nil {
		return nil, readError(err)
	}
	// A newer format may be signed in another way, so its number is looked at first. Nothing else is, until it is signed.
	var stamp struct{ Format int }
	if json.Unmarshal(text, &stamp) == nil && stamp.Format > format {
		return nil, fmt.Errorf("it has format %d and this Berth knows formats up to %d: update to a release in between first", stamp.Format, format)
	}
	if err := r.next(signatureName); err != nil {
		return nil, err
	}
	signed, err := io.ReadAll(io.LimitReader(r.archive, maxText))
	if err != nil {
		return nil, readError(err)
	}
	if err := signature.Verify(text, signed, Namespace, keys); errors.As(err, new(*signature.ForeignError)) {
		return nil, fmt.Errorf("%w: sign it with a trusted key, or add this one to updateKeys in the seed and restart", err)
	} else if err != nil {
		return nil, fmt.Errorf("%w: download or build it again", err)
	}
	err = json.Unmarshal(text, &r.Manifest)
	for _, size := range []int64{r.Kernel.Size, r.Root.Size, r.Verity.Size} {
		if err != nil || r.Format != format || size <= 0 || size > maxPart {
			return nil, errors.New("its manifest is not valid: build it again with `make update`")
		}
	}
	return r, nil
}

func (r *Reader) next(name string) error {
	header, err := r.archive.Next()
	if err != nil {
		return readError(err)
	}
	if header.Name != name {
		return errChanged
	}
	return nil
}

func readError(err error) error {
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errCut
	case errors.Is(err, tar.ErrHeader):
		return errChanged
	}
	return fmt.Errorf("receive it: %w", err)
}

// Spool is an empty file.
type Spool interface {
	io.Writer
	io.ReaderAt
}

// Receive copies the parts to the spool, and returns them only if all are as the manifest says.
func (r *Reader) Receive(spool Spool, progress func(done, total int64)) (Parts, error) {
	var parts Parts
	var done int64
	buffer := make([]byte, min(r.Size(), 1<<20))
	for _, member := range members(&r.Manifest, &parts) {
		if err := r.next(member.name); err != nil {
			return Parts{}, err
		}
		*member.data = io.NewSectionReader(spool, done, member.part.Size)
		sum := sha256.New()
		for left := member.part.Size; left > 0; {
			chunk := buffer[:min(left, int64(len(buffer)))]
			if _, err := io.ReadFull(r.archive, chunk); err != nil {
				return Parts{}, readError(err)
			}
			if _, err := io.MultiWriter(spool, sum).Write(chunk); err != nil {
				return Parts{}, fmt.Errorf("store it: %w", err)
			}
			left, done = left-int64(len(chunk)), done+int64(len(chunk))
			progress(done, r.Size())
		}
		if hex.EncodeToString(sum.Sum(nil)) != member.part.SHA256 {
			return Parts{}, errChanged
		}
	}
	return parts, nil
}
