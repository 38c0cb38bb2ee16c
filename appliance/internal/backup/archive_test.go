package backup

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"filippo.io/age"
)

// A memoryDisk counts the bytes that are written to it.
type memoryDisk struct {
	data    []byte
	written int
}

func (d *memoryDisk) WriteAt(data []byte, offset int64) (int, error) {
	d.written += len(data)
	return copy(d.data[offset:], data), nil
}

// contentsOf makes a volume of each slice.
func contentsOf(cluster []byte, disks ...[]byte) *Contents {
	c := &Contents{Cluster: bytes.NewReader(cluster), Secret: []byte("secret")}
	for i, disk := range disks {
		volume := Volume{Name: fmt.Sprint("pvc-", i), Size: int64(len(disk)), Block: i == 1, Claim: "default/data"}
		c.Disks = append(c.Disks, Disk{Volume: volume, Each: func(visit func(int64, []byte) error) (err error) {
			for at := 0; at < len(disk) && err == nil; at += ChunkSize {
				if chunk := disk[at : at+ChunkSize]; bytes.Count(chunk, []byte{0}) < ChunkSize {
					err = visit(int64(at), chunk)
				}
			}
			return err
		}})
	}
	return c
}

func archiveOf(t testing.TB, c *Contents) []byte {
	t.Helper()
	var file bytes.Buffer
	must(t, c.Write(&file))
	return file.Bytes()
}

// unpack reads a backup as a restore does.
func unpack(from io.Reader, newDisk func(Volume) io.WriterAt) error {
	a, err := OpenArchive(from)
	if err != nil {
		return err
	}
	_, _, err = Verify(a.Cluster)
	for _, v := range a.Volumes {
		if err == nil {
			err = a.Fill(newDisk(v))
		}
	}
	return err
}

func disksIn(from io.Reader) (disks []*memoryDisk, err error) {
	err = unpack(from, func(v Volume) io.WriterAt {
		disks = append(disks, &memoryDisk{data: make([]byte, v.Size)})
		return disks[len(disks)-1]
	})
	return disks, err
}

// A boundsDisk keeps nothing, and fails a test at a write outside its volume.
type boundsDisk struct {
	t    testing.TB
	size int64
}

func (d boundsDisk) WriteAt(data []byte, offset int64) (int, error) {
	if offset < 0 || offset > d.size-int64(len(data)) {
		d.t.Errorf("%d bytes are written at %d of %d", len(data), offset, d.size)
	}
	return len(data), nil
}

func verifyArchive(t testing.TB, file []byte) error {
	return unpack(bytes.NewReader(file), func(v Volume) io.WriterAt { return boundsDisk{t, v.Size} })
}

// marked returns a disk with one byte set in each of some chunks.
func marked(chunks int, marks ...int) []byte {
	disk := make([]byte, chunks*ChunkSize)
	for _, chunk := range marks {
		disk[chunk*ChunkSize] = byte(chunk + 1)
	}
	return disk
}

func TestVolumesComeBackWithTheirHoles(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	for round := range 20 {
		disks, pages := make([][]byte, random.IntN(4)), 0
		for i := range disks {
			disks[i] = make([]byte, (1+random.IntN(4))*ChunkSize)
			for range random.IntN(4) {
				start := random.IntN(len(disks[i]))
				_, _ = source.Read(disks[i][start:min(start+random.IntN(1<<random.IntN(23)), len(disks[i]))])
			}
			for page := range slices.Chunk(disks[i], pageSize) {
				if bytes.Count(page, []byte{0}) < pageSize {
					pages++
				}
			}
		}
		cluster := write(t, []Object{{Key: "/a", Value: noise(random.IntN(200 << 10))}}, nil)
		file := archiveOf(t, contentsOf(cluster, disks...))
		if len(disks) == 0 && !bytes.Equal(file, cluster) {
			t.Errorf("round %d: a cluster without volumes has not format 1", round)
		}
		if most := len(cluster) + pages*pageSize + 8<<10; len(file) > most {
			t.Errorf("round %d: the file has %d bytes, want at most %d", round, len(file), most)
		}
		got, err := disksIn(iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(file))))
		must(t, errors.Join(err, Copy(io.Discard, bytes.NewReader(file))))
		for i, disk := range got {
			if pages -= disk.written / pageSize; !bytes.Equal(disk.data, disks[i]) {
				t.Errorf("round %d: volume %d differs", round, i)
			}
		}
		if len(got) != len(disks) || pages != 0 {
			t.Errorf("round %d: %d of %d volumes came back, with %d pages too many", round, len(got), len(disks), -pages)
		}
	}
}

// The files were written by the first release with volumes, and must stay readable.
func TestFormatTwo(t *testing.T) {
	for _, name := range []string{"format2.berth", "format2.index.berth"} {
		file, err := os.ReadFile(filepath.Join("testdata", name))
		must(t, err)
		disks, err := assembled(file, "testdata")
		if must(t, err); len(disks) != 2 || !bytes.Equal(disks[0].data, marked(3, 0, 2)) || !bytes.Equal(disks[1].data, marked(1)) {
			t.Errorf("%s has other volumes", name)
		}
	}
}

func TestEveryCutAndChangeOfAnArchiveIsRefused(t *testing.T) {
	file := archiveOf(t, contentsOf(small(t), marked(2, 1), marked(1), marked(1, 0)))
	must(t, verifyArchive(t, file))
	for at := range file {
		changed := slices.Clone(file)
		changed[at] ^= 1
		for what, bad := range map[string][]byte{"a cut": file[:at], "a change": changed} {
			refused(t, fmt.Sprint(what, " at ", at), verifyArchive(t, bad), "")
			refused(t, fmt.Sprint("copying ", what, " at ", at), Copy(io.Discard, bytes.NewReader(bad)), "")
		}
	}
}

// sealFrames returns an archive with a good checksum around any frames.
func sealFrames(t testing.TB, frames ...[]byte) []byte {
	var file bytes.Buffer
	out, err := newSummed(&file, archiveFormat)
	must(t, err)
	_, err = out.Write(slices.Concat(frames...))
	must(t, errors.Join(err, out.end()))
	return file.Bytes()
}

func frameOf(t testing.TB, k kind, parts ...any) []byte {
	var frame bytes.Buffer
	must(t, writeFrame(&frame, k, parts...))
	return frame.Bytes()
}

func TestArchivesThatBerthDoesNotWriteAreRefused(t *testing.T) {
	packer, err := newPacker(nil)
	must(t, err)
	chunk := func(volume uint32, offset int64, size int) []byte {
		return frameOf(t, kindChunk, position{volume, offset}, packer.EncodeAll(bytes.Repeat([]byte{1}, size), nil))
	}
	list := func(text string) []byte { return frameOf(t, kindVolumes, []byte(text)) }
	two, cluster := list(`[{"name":"a","size":2097152},{"name":"b","size":1048576}]`), frameOf(t, kindPiece, small(t))
	whole := sealFrames(t, two, cluster, chunk(0, ChunkSize, ChunkSize), chunk(1, 0, ChunkSize))
	must(t, verifyArchive(t, whole))
	for what, frames := range map[string][][]byte{
		"no list":                  {cluster},
		"an empty list":            {list(`[]`), cluster},
		"a name twice":             {list(`[{"name":"a","size":1048576},{"name":"a","size":1048576}]`), cluster},
		"a negative size":          {list(`[{"name":"a","size":-9223372036854775808}]`), cluster},
		"an archive in it":         {two, frameOf(t, kindPiece, whole)},
		"a piece behind a chunk":   {two, cluster, chunk(0, 0, ChunkSize), cluster},
		"a chunk twice":            {two, cluster, chunk(0, 0, ChunkSize), chunk(0, 0, ChunkSize)},
		"volumes out of order":     {two, cluster, chunk(1, 0, ChunkSize), chunk(0, 0, ChunkSize)},
		"a volume that is unknown": {two, cluster, chunk(2, 0, ChunkSize)},
		"a chunk past the end":     {two, cluster, chunk(1, ChunkSize, ChunkSize)},
		"a chunk before the start": {two, cluster, chunk(0, -ChunkSize, ChunkSize)},
		"a chunk between two":      {two, cluster, chunk(0, pageSize, ChunkSize)},
		"a short chunk":            {two, cluster, chunk(0, 0, pageSize)},
		"a long chunk":             {two, cluster, chunk(0, 0, 8*ChunkSize)},
		"a reference":              {two, cluster, frameOf(t, kindReference, position{}, reference{})},
		"a frame of 4 GiB":         {two, cluster, []byte("C\xff\xff\xff\xff")},
	} {
		refused(t, what, verifyArchive(t, sealFrames(t, frames...)), "cut or changed")
	}
}

func TestVolumesDoNotCountTowardsTheLimit(t *testing.T) {
	for want, file := range map[error][]byte{errTooBig: small(t), nil: archiveOf(t, contentsOf(small(t), marked(1, 0)))} {
		c, err := newChecked(bytes.NewReader(file))
		must(t, err)
		c.size = MaxSize
		if _, err := io.Copy(io.Discard, c); !errors.Is(err, want) {
			t.Errorf("format %d gives %v, want %v", c.format, err, want)
		}
	}
}

func TestAFailedVolumeLeavesNoWholeFile(t *testing.T) {
	c, broken := contentsOf(write(t, []Object{{Key: "/a", Value: noise(200 << 10)}}, nil), marked(1)), errors.New("the disk is broken")
	c.Disks[0].Each = func(func(int64, []byte) error) error { return broken }
	var file bytes.Buffer
	if err := c.Write(&file); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
	refused(t, "what was written", verifyArchive(t, file.Bytes()), "cut or changed")
}

// A plainFolder is a ChunkFolder at a path.
type plainFolder struct {
	path       string
	recipients []age.Recipient
}

func (f plainFolder) Name() string { return filepath.Base(f.path) }

func (f plainFolder) Use(name ChunkName, pack func() []byte) error {
	return errors.Join(os.MkdirAll(f.path, 0o700), WriteFile(filepath.Join(f.path, name.String()), Encrypt(f.recipients, func(to io.Writer) error {
		_, err := to.Write(pack())
		return err
	})))
}

func indexOf(t testing.TB, c *Contents, folder plainFolder) []byte {
	t.Helper()
	var index bytes.Buffer
	must(t, c.WriteIndex(&index, folder, folder.recipients))
	return index.Bytes()
}

func assembled(index []byte, dir string, identities ...age.Identity) ([]*memoryDisk, error) {
	whole, err := Assemble(bytes.NewReader(index), dir, identities)
	if err != nil {
		return nil, err
	}
	defer whole.Close()
	return disksIn(whole)
}

func TestAnIndexNeedsEachOfItsChunks(t *testing.T) {
	key, err := age.GenerateX25519Identity()
	must(t, err)
	for _, recipients := range [][]age.Recipient{nil, {key.Recipient()}} {
		dir, disk := t.TempDir(), marked(4, 1, 3)
		index := indexOf(t, contentsOf(small(t), disk), plainFolder{filepath.Join(dir, "daily.chunks"), recipients})
		disks, err := assembled(index, dir, key)
		if must(t, err); !bytes.Equal(disks[0].data, disk) {
			t.Error("the volume differs")
		}
		refused(t, "an index alone", verifyArchive(t, index), "folder of chunks")
		_, err = assembled(index, "", key)
		refused(t, "an index that lies nowhere", err, "folder of chunks")
		_, err = assembled(index[:len(index)-1], dir, key)
		refused(t, "an index that was cut", err, "cut or changed")

		paths, _ := filepath.Glob(filepath.Join(dir, "daily.chunks", "*"))
		first, errFirst := os.ReadFile(paths[0])
		second, errSecond := os.ReadFile(paths[1])
		must(t, errors.Join(errFirst, errSecond))
		for what, content := range map[string][]byte{"another chunk": second, "a cut chunk": first[:len(first)-1], "an empty chunk": nil} {
			must(t, os.WriteFile(paths[0], content, 0o600))
			_, err = assembled(index, dir, key)
			refused(t, what, err, paths[0]+" is damaged")
		}
		must(t, os.Remove(paths[0]))
		_, err = assembled(index, dir, key)
		refused(t, "no chunk", err, paths[0]+" is missing")
	}
	for _, folder := range []string{"", "..", "/etc", "a/b"} {
		_, err := assembled(sealFrames(t, frameOf(t, kindFolder, []byte(folder))), t.TempDir())
		refused(t, "the folder "+folder, err, "cut or changed")
	}
}

func TestChunkNamesDependOnTheClusterAndItsRecipients(t *testing.T) {
	a, errA := age.GenerateX25519Identity()
	b, errB := age.GenerateHybridIdentity()
	must(t, errors.Join(errA, errB))
	name := func(secret string, keys ...string) ChunkName {
		recipients, err := Recipients(keys)
		must(t, err)
		return newNamingKey([]byte(secret), recipients).name([32]byte{})
	}
	first, second := a.Recipient().String(), b.Recipient().String()
	names := map[ChunkName]bool{name("one"): true, name("two"): true, name("one", first): true, name("one", second): true, name("one", first, second): true}
	if len(names) != 5 || !names[name("one", second, first)] {
		t.Errorf("there are %d names, want 5 that do not depend on the recipients' order", len(names))
	}
	text := ChunkName{0xab}.String()
	for candidate, want := range map[string]bool{text: true, strings.ToUpper(text): false, text + "00": false, text[2:]: false, "": false} {
		if _, ok := ParseChunkName(candidate); ok != want {
			t.Errorf("%q is a chunk's name: want %t", candidate, want)
		}
	}
}

// FuzzArchive takes its input both as a file and as the frames of one whose checksum is right.
func FuzzArchive(f *testing.F) {
	dir := f.TempDir()
	for _, file := range [][]byte{
		archiveOf(f, contentsOf(small(f), marked(2, 1), marked(1, 0))),
		indexOf(f, contentsOf(small(f), marked(2, 1)), plainFolder{path: filepath.Join(dir, "chunks")}),
	} {
		f.Add(file)
		f.Add(file[len(firstLine(archiveFormat)) : len(file)-32])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, file := range [][]byte{data, sealFrames(t, data)} {
			whole, err := Assemble(bytes.NewReader(file), dir, nil)
			if err == nil {
				err = errors.Join(unpack(whole, func(v Volume) io.WriterAt { return boundsDisk{t, v.Size} }), whole.Close())
			}
			if err == nil {
				must(t, Copy(io.Discard, bytes.NewReader(file)))
			} else if !errors.Is(err, ErrInvalid) {
				t.Errorf("the error %v does not blame the file", err)
			}
		}
	})
}
