package backup

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/fxamacker/cbor/v2"
	"github.com/klauspost/compress/zstd"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// A whole appliance's backup is the line "berth-appliance 1", frames, and the sha256. The first frame has the manifest. Each
// section is a frame with its header, and then its body in pieces of up to ChunkSize, each packed by itself.
const (
	applianceMagic  = "berth-appliance "
	applianceFormat = 1
	// ofAppliance stands for that format among those of a cluster.
	ofAppliance = -1

	kindSection kind = 'S'
)

var (
	errOfAppliance = fmt.Errorf("%w: it is of a whole appliance; give it to `berth appliance restore`", ErrInvalid)
	errOfCluster   = fmt.Errorf("%w: it is of one cluster; give it to `berth cluster restore`", ErrInvalid)
)

// ApplianceManifest is what a restore needs before there is a database.
type ApplianceManifest struct {
	TakenAt   time.Time        `json:"takenAt"`
	Appliance string           `json:"appliance"`
	Ports     config.PortRange `json:"ports"`
	Config    []byte           `json:"config"`
	ControlCA []byte           `json:"controlCA"`
	// VaultKey is empty if the secrets are in an OpenBao.
	VaultKey []byte `json:"vaultKey,omitempty"`
}

// A Section has one of its fields set, and Database or Instance too where the comment names them.
type Section struct {
	// Image is the sha256 of an archive that clusters have loaded, which is the body. It comes before the first that has it.
	Image string `json:"image,omitempty"`
	// Instance begins a cluster's sections, in place of any that came before. Images are those that it has loaded.
	Instance string      `json:"instance,omitempty"`
	Images   []api.Image `json:"images,omitempty"`
	// Volume is one of the last Instance's. The body has the offset and the data of each chunk.
	Volume *Volume `json:"volume,omitempty"`

	// Database is the one that the fields below are about.
	Database string `json:"database,omitempty"`
	// Revision is that of a store, whose Objects are the body, in CBOR.
	Revision *int64 `json:"revision,omitempty"`
	// Table has its rows in the body, in the text format of COPY. Without either, the body is SQL.
	Table string `json:"table,omitempty"`
}

// WriteAppliance writes a whole file, whose sections come from one or more SectionWriters.
func WriteAppliance(to io.Writer, manifest ApplianceManifest, sections func(io.Writer) error) error {
	text, err := json.Marshal(manifest)
	if err != nil {
		return fmt.Errorf("encode the manifest: %w", err)
	} else if len(text) > maxArchiveFrame {
		return fmt.Errorf("the configuration takes more than %d MiB in a backup, which is the limit: give its manifests as paths", maxArchiveFrame>>20)
	}
	file, err := newSummed(to, ofAppliance)
	if err != nil {
		return err
	}
	if err := writeFrame(file, kindManifest, text); err != nil {
		return err
	}
	if err := sections(file); err != nil {
		return err
	}
	return file.end()
}

// A SectionWriter writes one section at a time.
type SectionWriter struct {
	to     io.Writer
	packer *zstd.Encoder
	packed []byte
}

// NewSectionWriter writes nothing yet.
func NewSectionWriter(to io.Writer) (*SectionWriter, error) {
	packer, err := newPacker(nil)
	return &SectionWriter{to: to, packer: packer}, err
}

// Add writes a section. body may be nil.
func (w *SectionWriter) Add(header Section, body func(io.Writer) error) error {
	text, _ := json.Marshal(header) // nothing in it can fail
	if err := writeFrame(w.to, kindSection, text); err != nil || body == nil {
		return err
	}
	pieces := bufio.NewWriterSize(packingWriter{w}, ChunkSize)
	if err := body(pieces); err != nil {
		return err
	}
	return pieces.Flush()
}

// AddStore writes the objects that each visits.
func (w *SectionWriter) AddStore(database string, revision int64, each func(visit func(Object) error) error) error {
	return w.Add(Section{Database: database, Revision: &revision}, func(to io.Writer) error {
		objects := cbor.NewEncoder(to)
		return each(func(o Object) error { return objects.Encode(o) })
	})
}

// AddVolume writes a volume of the last instance.
func (w *SectionWriter) AddVolume(disk Disk) error {
	return w.Add(Section{Volume: &disk.Volume}, func(to io.Writer) error {
		return disk.Each(func(offset int64, data []byte) error {
			if err := binary.Write(to, binary.BigEndian, offset); err != nil {
				return err
			}
			_, err := to.Write(data)
			return err
		})
	})
}

type packingWriter struct{ *SectionWriter }

func (p packingWriter) Write(data []byte) (written int, err error) {
	for written < len(data) {
		piece := data[written:min(written+ChunkSize, len(data))]
		p.packed = p.packer.EncodeAll(piece, p.packed[:0])
		if err := writeFrame(p.to, kindPiece, p.packed); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}

// An ApplianceReader reads the present section's body. All that it gave is good only once Next has returned nil.
type ApplianceReader struct {
	Manifest ApplianceManifest

	frames   *frames
	unpacker *chunkUnpacker
	unread   []byte
	// ahead is true if the present frame is the one behind the body.
	ahead bool
	err   error
}

// OpenAppliance reads as far as the manifest.
func OpenAppliance(file io.Reader) (*ApplianceReader, error) {
	from := bufio.NewReaderSize(file, bufferSize)
	format, err := formatOf(from)
	if err != nil {
		return nil, err
	} else if format != ofAppliance {
		return nil, errOfCluster
	}
	r := new(ApplianceReader)
	if r.frames, err = openFrames(from); err != nil {
		return nil, err
	}
	if r.frames.kind != kindManifest || json.Unmarshal(r.frames.body, &r.Manifest) != nil {
		return nil, errDamaged
	}
	r.unpacker, err = newChunkUnpacker()
	return r, err
}

// Next passes over the rest of the present section, and returns the next one's header. At the end of a good file that is nil.
func (r *ApplianceReader) Next() (*Section, error) {
	if _, err := io.Copy(io.Discard, r); err != nil || r.frames.kind == kindEnd {
		return nil, err
	}
	header := new(Section)
	if r.ahead = false; r.frames.kind != kindSection || json.Unmarshal(r.frames.body, header) != nil {
		return nil, errDamaged
	}
	return header, nil
}

func (r *ApplianceReader) Read(into []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.err != nil {
			return 0, r.err
		} else if r.ahead {
			return 0, io.EOF
		}
		if r.err = r.frames.advance(); r.err != nil {
			continue
		}
		if r.ahead = r.frames.kind != kindPiece; !r.ahead {
			r.unread, r.err = r.unpacker.unpackPiece(r.frames.body)
		}
	}
	n := copy(into, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// Check reads the rest of the file. A part that made no sense may be explained by its checksum.
func (r *ApplianceReader) Check() error {
	for {
		if header, err := r.Next(); header == nil {
			return err
		}
	}
}

// Objects returns a function that gives those of a store, and then nil.
func (r *ApplianceReader) Objects() func() (*Object, error) {
	objects := cbor.NewDecoder(r)
	return func() (*Object, error) {
		o := new(Object)
		if err := objects.Decode(o); errors.Is(err, io.EOF) {
			return nil, nil
		} else if err != nil {
			return nil, r.cause()
		}
		return o, nil
	}
}

// Fill writes a volume to a disk that is all zeros, whose holes it leaves.
func (r *ApplianceReader) Fill(disk io.WriterAt) error {
	for chunk := make([]byte, ChunkSize); ; {
		var offset int64
		if err := binary.Read(r, binary.BigEndian, &offset); errors.Is(err, io.EOF) {
			return nil
		} else if _, errData := io.ReadFull(r, chunk); err != nil || errData != nil {
			return r.cause()
		}
		if err := writePages(disk, offset, chunk); err != nil {
			return err
		}
	}
}

func (r *ApplianceReader) cause() error {
	if r.err != nil {
		return r.err
	}
	return errDamaged
}
