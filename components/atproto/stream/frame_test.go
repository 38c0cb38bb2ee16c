package stream

import (
	"bytes"
	"reflect"
	"strings"
	"testing"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/fxamacker/cbor/v2"
	"github.com/ipfs/go-cid"
	"github.com/ipld/go-car"
	carutil "github.com/ipld/go-car/util"

	"github.com/berth/berth/components/atproto"
	"github.com/berth/berth/components/atproto/stream/streamtest"
)

const notes = "org.example.note"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func note(key, text string) atproto.Record {
	value := atproto.Value{"$type": notes, "text": text, "bytes": atdata.Bytes("x")}
	return atproto.Record{URI: atproto.NewURI("did:web:a.example", notes, key), CID: must(value.CID()).String(), Value: value}
}

func cborFrame(seq int64, record atproto.Record) []byte {
	sum, blocks := must(cid.Decode(record.CID)), new(bytes.Buffer)
	must(0, car.WriteHeader(&car.CarHeader{Roots: []cid.Cid{sum}, Version: 1}, blocks))
	must(0, carutil.LdWrite(blocks, sum.Bytes(), must(atdata.MarshalCBOR(record.Value))))
	ops := []map[string]any{
		{"path": record.URI.Collection() + "/" + record.URI.Key(), "cid": cbor.Tag{Number: 42, Content: append([]byte{0}, sum.Bytes()...)}},
		{"path": notes + "/deleted", "cid": nil},
	}
	body := must(cbor.Marshal(map[string]any{"seq": seq, "repo": record.URI.Repo(), "time": atproto.Now(), "ops": ops, "blocks": blocks.Bytes()}))
	return append([]byte("\xa2atg#commitbop\x01"), body...)
}

func TestAValueIsKeptOnlyIfItHasItsCID(t *testing.T) {
	good, large, forged, other, badKey := note("k", "hi"), note("k", strings.Repeat("x", maxValue)), note("k", "hi"), note("k", ""), note("a b", "")
	forged.Value["text"] = "forged"
	other.URI = atproto.NewURI("did:web:a.example", "org.example.other", "k")
	bare := func(r atproto.Record) []atproto.Record { return []atproto.Record{{URI: r.URI, CID: r.CID}} }
	for name, test := range map[string]struct {
		record atproto.Record
		want   []atproto.Record
	}{"good": {good, []atproto.Record{good}}, "large": {large, bare(large)}, "forged": {forged, bare(forged)}, "unwanted": {other, nil}, "a bad key": {badKey, nil}} {
		check := func(kind string, got frame, want []atproto.Record) {
			if got.Seq != 7 || got.Time.IsZero() || !reflect.DeepEqual(got.Records, want) {
				t.Errorf("%s from %s: got %.300v", name, kind, got)
			}
		}
		check("CBOR", must(parseCBOR(cborFrame(7, test.record), []string{notes})), test.want)
		check("Jetstream", must(parseJSON(streamtest.JetstreamFrame(7, test.record), []string{notes})), test.want)
		if test.want != nil {
			test.want = bare(test.record)
		}
		check("the relay", must(parseJSON(streamtest.RelayFrame(7, test.record), []string{notes})), test.want)
	}
}

func textFrames() map[string]*frame {
	return map[string]*frame{
		`{"error": "FutureCursor", "message": "x"}`:      {failure: "FutureCursor"},
		`{"$type": "error", "error": "ConsumerTooSlow"}`: {failure: "ConsumerTooSlow"},
		`{"$type": "message", "payload": {"$type": "network.bsky.jetstream.subscribeEvents#info", "name": "OutdatedCursor"}}`: {notice: "OutdatedCursor"},
		`{"$type": "message", "payload": {"$type": "network.bsky.jetstream.subscribeEvents#commit", "seq": 3, "operation": "delete",
			"did": "did:web:a.example", "collection": "org.example.note", "rkey": "k"}}`: {Event: Event{Seq: 3}},
		`{"$type": "com.atproto.sync.subscribeRepos#commit", "seq": 4, "ops": [{"path": "org.example.note/k", "cid": null}]}`: {Event: Event{Seq: 4}},
		`{"$type": "com.atproto.sync.subscribeRepos#new", "seq": 5}`:                                                          {Event: Event{Seq: 5}},
		// The first of these is Jetstream v1.
		`{"did": "did:web:a.example", "time_us": 1725911162329308, "kind": "commit"}`: nil,
		`{"$type": "com.atproto.sync.subscribeRepos#commit"}`:                         nil,
		`{"$type": "message"}`: nil, `[]`: nil, `hello`: nil,
	}
}

func TestFramesWithoutRecords(t *testing.T) {
	for text, want := range textFrames() {
		if got, err := parseJSON([]byte(text), []string{notes}); (err != nil) != (want == nil) || want != nil && !reflect.DeepEqual(got, *want) {
			t.Errorf("%s: got %+v, %v", text, got, err)
		}
	}
	if got := must(parseCBOR([]byte("\xa1bop\x20\xa1eerrorlFutureCursor"), nil)); got.failure != "FutureCursor" {
		t.Errorf("got %+v", got)
	}
	if _, err := parseCBOR([]byte("\xa0\xa0"), nil); err == nil {
		t.Error("two empty maps are a frame")
	}
}

func fuzzParser(f *testing.F, parse func([]byte, []string) (frame, error)) {
	f.Fuzz(func(t *testing.T, message []byte) {
		got, err := parse(message, []string{notes})
		if got.Seq < 0 || len(got.Records) > maxRecords || len(got.Records) > 0 && (err != nil || got.Seq == 0) {
			t.Errorf("got %+v, %v", got, err)
		}
		for _, record := range got.Records {
			if err := record.Ref().Check(notes); err != nil {
				t.Error(err)
			}
		}
	})
}

func FuzzParseCBOR(f *testing.F) {
	f.Add(cborFrame(7, note("k", "hi")))
	f.Add([]byte("\xa1bop\x20\xa1eerrorlFutureCursor"))
	fuzzParser(f, parseCBOR)
}

func FuzzParseJSON(f *testing.F) {
	f.Add(streamtest.RelayFrame(7, note("k", "hi")))
	f.Add(streamtest.JetstreamFrame(7, note("k", "hi")))
	for text := range textFrames() {
		f.Add([]byte(text))
	}
	fuzzParser(f, parseJSON)
}
