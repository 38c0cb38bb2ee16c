// Package volume is the protocol by which a node uses a volume on its appliance, and the node's client. It builds everywhere.
//
// A connection begins with a line of JSON in each direction: a Hello and a Welcome. After that each request and each answer
// is a Header, followed by the data of a write or of a read's answer. The server performs requests in order. It does not answer
// writes and discards: the answer to a flush says that all before it is on disk.
//
// Package store is the server, package device turns a client into a block device, and package csi gives that to pods.
package volume

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
)

// The limits of one request.
const (
	MaxData    = 1 << 20
	MaxDiscard = 1 << 30
)

// Hello asks for a volume.
type Hello struct {
	Volume string `json:"volume"`
	// Session is random, and stands for one attachment: the node's caches of the volume are valid for as long as it lasts.
	Session string `json:"session"`
	// Resume is false for a new attachment.
	Resume bool `json:"resume,omitempty"`
	// Writes is true if the client has writes to send, so that a server without room can save it the trouble.
	Writes bool `json:"writes,omitempty"`
}

// Welcome answers a Hello.
type Welcome struct {
	Size int64 `json:"size,omitempty"`
	// Block is true of a volume that has no file system of Berth's.
	Block bool `json:"block,omitempty"`
	// Refusal is empty if the connection is accepted. The client may try again, unless Revoked says that its session is over.
	Refusal string `json:"refusal,omitempty"`
	Revoked bool   `json:"revoked,omitempty"`
}

// ReadLine reads a Hello or a Welcome, which must fit the reader's buffer.
func ReadLine(from *bufio.Reader, message any) error {
	line, err := from.ReadSlice('\n')
	if err != nil {
		return err
	}
	return json.Unmarshal(line, message)
}

// Op is the kind of a request, and of its answer.
type Op byte

// The answer to Flush has the volume's size as its offset. Detach is a flush that also ends the session.
const (
	Read Op = iota + 1
	Write
	Discard
	Flush
	Detach
)

// Header begins each request and each answer. An answer has its request's ID.
type Header struct {
	Op     Op
	ID     uint64
	Offset int64
	Length uint32
}

// HeaderSize is the length of an encoded Header.
const HeaderSize = 1 + 8 + 8 + 4

// Append encodes the header.
func (h Header) Append(to []byte) []byte {
	to = binary.BigEndian.AppendUint64(append(to, byte(h.Op)), h.ID)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(to, uint64(h.Offset)), h.Length)
}

// ReadHeader returns a header that is not checked yet.
func ReadHeader(from io.Reader) (Header, error) {
	var b [HeaderSize]byte
	_, err := io.ReadFull(from, b[:])
	return Header{Op(b[0]), binary.BigEndian.Uint64(b[1:]), int64(binary.BigEndian.Uint64(b[9:])), binary.BigEndian.Uint32(b[17:])}, err
}

// Check refuses a request that a volume of this size cannot take.
func (h Header) Check(size int64) error {
	var limit uint32
	switch h.Op {
	case Read, Write:
		limit = MaxData
	case Discard:
		limit = MaxDiscard
	case Flush, Detach:
	default:
		return fmt.Errorf("the request has the unknown kind %d", h.Op)
	}
	if h.Length > limit {
		return fmt.Errorf("the request is for %d bytes, and its limit is %d", h.Length, limit)
	}
	if h.Offset < 0 || h.Offset > size-int64(h.Length) {
		return fmt.Errorf("the request is for %d bytes at %d, outside the volume's %d", h.Length, h.Offset, size)
	}
	return nil
}
