package stream

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/fxamacker/cbor/v2"
	"github.com/ipfs/go-cid"
	"github.com/ipld/go-car"

	"github.com/berth/berth/components/atproto"
)

// The methods that a stream's URL ends in.
const (
	firehoseMethod  = "com.atproto.sync.subscribeRepos"
	jetstreamMethod = "network.bsky.jetstream.subscribeEvents"
)

const (
	// maxRecords is the protocol's limit for one commit.
	maxRecords = 200
	// maxValue bounds a value that is kept in memory. A larger record is only named.
	maxValue = 16 << 10
)

// An Event is one commit to a repo.
type Event struct {
	Seq int64
	// Time is what the stream says, or zero.
	Time time.Time
	// Records are those that the commit writes to the wanted collections. Each is only the stream's word, and may be gone by now,
	// so whoever acts on one fetches it first. Its Value is nil unless the stream sent one that has its CID.
	Records []atproto.Record
}

// A frame is an event, a notice or a failure.
type frame struct {
	Event
	// notice names an #info frame, and failure the error with which the server ends the stream.
	notice, failure string
}

var errUnknownFrame = errors.New("it is neither a frame of subscribeRepos nor one of Jetstream v2")

// name adds a record without its value, if it is wanted and well formed. Its author chose the path, so a bad one is no fault of the stream.
func (f *frame) name(collections []string, repo, path, sum string) {
	collection, _, _ := strings.Cut(path, "/")
	if !slices.Contains(collections, collection) || len(f.Records) >= maxRecords {
		return
	}
	ref := atproto.Ref{URI: atproto.URI("at://" + repo + "/" + path), CID: sum}
	if len(sum) <= 128 && ref.Check(collection) == nil {
		f.Records = append(f.Records, atproto.Record{URI: ref.URI, CID: ref.CID})
	}
}

// parseCBOR reads a binary frame of subscribeRepos. The blocks of commits that are not wanted, which are nearly all, are not looked into.
func parseCBOR(message []byte, collections []string) (f frame, err error) {
	var header struct {
		Op   int
		Type string `cbor:"t"`
	}
	var body struct {
		Seq                     int64
		Repo, Time, Name, Error string
		Blocks                  []byte
		Ops                     []struct {
			Path string
			// CID is a link: bytes under a tag, with a zero ahead of the CID. It is null in a deletion.
			CID []byte
		}
	}
	rest, err := cbor.UnmarshalFirst(message, &header)
	if err == nil {
		err = cbor.Unmarshal(rest, &body)
	}
	switch {
	case err != nil:
		return f, fmt.Errorf("%w: %.100s", errUnknownFrame, err.Error())
	case header.Op == -1 && body.Error != "":
		return frame{failure: body.Error}, nil
	case header.Op != 1 || !strings.HasPrefix(header.Type, "#") || header.Type == "#commit" && body.Seq < 1:
		return f, errUnknownFrame
	case header.Type != "#commit":
		return frame{Event: Event{Seq: max(body.Seq, 0)}, notice: body.Name}, nil
	}
	f.Seq, f.Time = body.Seq, atproto.ParseTime(body.Time)
	for _, op := range body.Ops {
		if sum, err := cid.Cast(bytes.TrimPrefix(op.CID, []byte{0})); err == nil {
			f.name(collections, body.Repo, op.Path, sum.String())
		}
	}
	if len(f.Records) > 0 {
		fillValues(f.Records, body.Blocks)
	}
	return f, nil
}

// fillValues gives records the values that an archive holds for them. The reader checks each block against its CID.
func fillValues(records []atproto.Record, blocks []byte) {
	archive, err := car.NewCarReader(bytes.NewReader(blocks))
	if err != nil {
		return
	}
	for {
		block, err := archive.Next()
		if err != nil {
			return
		}
		sum := block.Cid().String()
		for i, record := range records {
			if record.CID == sum && record.Value == nil && len(block.RawData()) <= maxValue {
				if value, err := atdata.UnmarshalCBOR(block.RawData()); err == nil {
					records[i].Value = value
				}
			}
		}
	}
}

// jsonFrame has the fields of both kinds of text frame: subscribeRepos as the market's own relay sends it, and Jetstream's.
type jsonFrame struct {
	Type        string `json:"$type"`
	Seq         int64
	Time        string
	Name, Error string

	Repo string
	Ops  []struct {
		Path string
		CID  struct {
			Link string `json:"$link"`
		}
	}

	DID, Collection, RKey, CID string
	Record                     json.RawMessage
}

// parseJSON reads a text frame.
func parseJSON(message []byte, collections []string) (f frame, err error) {
	var envelope struct {
		jsonFrame
		Payload jsonFrame
	}
	if err := json.Unmarshal(message, &envelope); err != nil {
		return f, fmt.Errorf("%w: %.100s", errUnknownFrame, err.Error())
	}
	body, method := envelope.jsonFrame, firehoseMethod
	if body.Error != "" {
		return frame{failure: body.Error}, nil
	} else if body.Type == "message" {
		body, method = envelope.Payload, jetstreamMethod
	}
	kind, ok := strings.CutPrefix(body.Type, method+"#")
	switch {
	case !ok || kind == "commit" && body.Seq < 1:
		return f, errUnknownFrame
	case kind != "commit":
		return frame{Event: Event{Seq: max(body.Seq, 0)}, notice: body.Name}, nil
	}
	f.Seq, f.Time = body.Seq, atproto.ParseTime(body.Time)
	if method == firehoseMethod {
		for _, op := range body.Ops {
			f.name(collections, body.Repo, op.Path, op.CID.Link)
		}
	} else if f.name(collections, body.DID, body.Collection+"/"+body.RKey, body.CID); len(f.Records) > 0 {
		f.Records[0].Value = valueWithCID(body.Record, body.CID)
	}
	return f, nil
}

// valueWithCID returns nil for a value that is large, malformed or not the one that a CID names.
func valueWithCID(text []byte, want string) atproto.Value {
	var value atproto.Value
	if len(text) > maxValue || value.UnmarshalJSON(text) != nil {
		return nil
	}
	if sum, err := value.CID(); err == nil && sum.String() == want {
		return value
	}
	return nil
}
