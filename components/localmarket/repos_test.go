//go:build linux

package localmarket_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bluesky-social/indigo/api/atproto"
	"github.com/bluesky-social/indigo/atproto/atclient"
	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/repo"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/bluesky-social/indigo/cmd/relay/stream"
	"github.com/bluesky-social/indigo/cmd/relay/stream/schedulers/sequential"
	"github.com/gorilla/websocket"
	"github.com/ipfs/go-cid"

	"github.com/berth/berth/components/localmarket"
	"github.com/berth/berth/components/localmarket/markettest"
)

const notes = "org.example.note"

type object = map[string]any

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func client(m *localmarket.Market, service string) *atclient.APIClient {
	return &atclient.APIClient{Client: m.Client(), Host: m.URL(service)}
}

func directory(m *localmarket.Market) *identity.BaseDirectory {
	return &identity.BaseDirectory{PLCURL: m.URL(localmarket.PLC), HTTPClient: *m.Client(), SkipHandleVerification: true}
}

// A user is an account with a session of indigo's client.
type user struct {
	*atclient.APIClient
	localmarket.Account
	t *testing.T
}

func login(t *testing.T, m *localmarket.Market, pds, name string) user {
	return loginAs(t, m, pds, must(m.Account(t.Context(), pds, name)))
}

func loginAs(t *testing.T, m *localmarket.Market, pds string, account localmarket.Account) user {
	session := must(atproto.ServerCreateSession(t.Context(), client(m, pds), &atproto.ServerCreateSession_Input{Identifier: account.Handle, Password: account.Password}))
	c := atclient.ResumePasswordSession(atclient.PasswordSessionData{
		AccessToken: session.AccessJwt, RefreshToken: session.RefreshJwt, AccountDID: syntax.DID(session.Did), Host: account.PDS,
	}, nil)
	c.Client = m.Client()
	return user{c, account, t}
}

func (u user) write(method, key string, fields object) (cid string, err error) {
	input := object{"repo": u.DID, "collection": notes, "rkey": key, "record": object{"$type": notes}}
	maps.Copy(input, fields)
	var output struct{ CID string }
	err = u.Post(u.t.Context(), syntax.NSID("com.atproto.repo."+method), input, &output)
	return output.CID, err
}

// fetch returns a body as it is.
func fetch(t *testing.T, m *localmarket.Market, url string) io.Reader {
	t.Helper()
	response, err := m.Client().Get(url)
	must(0, err)
	defer response.Body.Close()
	body := must(io.ReadAll(response.Body))
	if response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s: %s", url, response.Status, body)
	}
	return bytes.NewReader(body)
}

// subscribe reads a firehose with indigo's consumer, and returns a function that waits for the next event.
func subscribe(t *testing.T, m *localmarket.Market, service, query string) func() *stream.XRPCStreamEvent {
	transport := m.Client().Transport.(*http.Transport)
	dialer := websocket.Dialer{NetDialContext: transport.DialContext, TLSClientConfig: transport.TLSClientConfig}
	conn, response, err := dialer.Dial(strings.Replace(m.URL(service), "https", "wss", 1)+"/xrpc/com.atproto.sync.subscribeRepos"+query, nil)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	events := make(chan *stream.XRPCStreamEvent, 4096)
	go func() {
		_ = stream.HandleRepoStream(t.Context(), conn, sequential.NewScheduler("test", func(_ context.Context, event *stream.XRPCStreamEvent) error {
			events <- event
			return nil
		}), slog.New(slog.DiscardHandler))
	}()
	return func() *stream.XRPCStreamEvent {
		select {
		case event := <-events:
			return event
		case <-time.After(2 * time.Minute):
			panic("no event came")
		}
	}
}

// Random writes, with a restart among them, must give a chain of commits that indigo verifies, and proofs that match a model.
func TestIndigoAcceptsEveryCommitAndProof(t *testing.T) {
	t.Parallel()
	options, ctx := markettest.Options(t), t.Context()
	m := markettest.Start(t, options)
	u := login(t, m, localmarket.Bob, "writer")
	model, commits, random := map[string]string{}, 0, rand.New(rand.NewPCG(1, 2))
	for i := range 400 {
		if i == 200 {
			m.Close()
			options.Listener = must(net.Listen("tcp", options.Listener.Addr().String()))
			m, u.Client = markettest.Start(t, options), m.Client()
			if again := must(m.Account(ctx, localmarket.Bob, "writer")); again != u.Account {
				t.Fatalf("after a restart the account is %s, want %s", again.DID, u.DID)
			}
		}
		key := fmt.Sprint("k", random.IntN(120))
		before := model[key]
		if random.IntN(3) == 0 {
			must(u.write("deleteRecord", key, nil))
			delete(model, key)
		} else {
			model[key] = must(u.write("putRecord", key, object{"record": object{"$type": notes, "n": random.IntN(3)}}))
		}
		if model[key] != before {
			commits++
		}
	}

	next := subscribe(t, m, localmarket.Relay, "?cursor=0")
	if next().RepoIdentity == nil || next().RepoAccount == nil {
		t.Fatal("the firehose does not start with the account's identity and status")
	}
	last := must(repo.VerifySyncMessage(ctx, directory(m), next().RepoSync))
	for i := range commits {
		event := next().RepoCommit
		if _, err := repo.VerifyCommitMessage(ctx, event); err != nil {
			t.Fatalf("commit %d, %s %s: %v", i, event.Ops[0].Action, event.Ops[0].Path, err)
		}
		if event.Seq != int64(i+4) || *event.Since != last.Rev || event.Rev <= last.Rev || cid.Cid(*event.PrevData) != last.Data {
			t.Fatalf("commit %d does not follow the one before", i)
		}
		last = must(repo.VerifyCommitSignatureFromCar(ctx, directory(m), event.Blocks))
	}

	sync := u.PDS + "/xrpc/com.atproto.sync."
	commit, whole, err := repo.LoadRepoFromCAR(ctx, fetch(t, m, sync+"getRepo?did="+u.DID))
	if err != nil || whole.MST.Verify() != nil || whole.MST.IsPartial() || commit.Data != last.Data {
		t.Fatalf("the exported repository is not the last commit's: %v", err)
	}
	for i := range 120 {
		key := fmt.Sprint("k", i)
		commit, proof, err := repo.LoadRepoFromCAR(ctx, fetch(t, m, sync+"getRecord?did="+u.DID+"&collection="+notes+"&rkey="+key))
		if err != nil || commit.Data != last.Data || !proof.MST.IsPartial() {
			t.Fatalf("the proof of %s is not a part of the last commit's tree: %v", key, err)
		}
		for _, r := range []*repo.Repo{proof, whole} {
			_, id, err := r.GetRecordBytes(ctx, notes, syntax.RecordKey(key))
			if want, present := model[key]; present && (err != nil || id.String() != want) || !present && !errors.Is(err, repo.ErrNotFound) {
				t.Fatalf("%s is %v, %v; want %q", key, id, err, want)
			}
		}
	}

	for _, reverse := range []bool{false, true} {
		listed := map[string]string{}
		for cursor := ""; ; {
			var page struct {
				Cursor  string
				Records []struct{ URI, CID string }
			}
			must(0, u.Get(ctx, "com.atproto.repo.listRecords", object{"repo": u.Handle, "collection": notes, "limit": 7, "cursor": cursor, "reverse": reverse}, &page))
			for _, record := range page.Records {
				listed[syntax.ATURI(record.URI).RecordKey().String()] += record.CID
			}
			if cursor = page.Cursor; cursor == "" {
				break
			}
		}
		if !maps.Equal(listed, model) {
			t.Errorf("with reverse=%t the pages hold %v, want %v", reverse, listed, model)
		}
	}
}

func TestFirehoses(t *testing.T) {
	t.Parallel()
	options := markettest.Options(t)
	m := markettest.Start(t, options)
	alice, bob := login(t, m, localmarket.Alice, "a"), login(t, m, localmarket.Bob, "b")
	relay, bobs := subscribe(t, m, localmarket.Relay, ""), subscribe(t, m, localmarket.Bob, "")

	var racers sync.WaitGroup
	won := make(chan string, 20)
	for i := range cap(won) {
		racers.Go(func() {
			if id, err := alice.write("putRecord", "once", object{"swapRecord": nil, "record": object{"$type": notes, "n": i}}); err == nil {
				won <- id
			} else if name(err) != "InvalidSwap" {
				t.Error(err)
			}
		})
	}
	if racers.Wait(); len(won) != 1 {
		t.Fatalf("%d racers made the record, want 1", len(won))
	}
	listing := must(atproto.SyncListReposByCollection(t.Context(), client(m, localmarket.Relay), notes, "", 10))
	if len(listing.Repos) != 1 || listing.Repos[0].Did != alice.DID {
		t.Errorf("the relay lists %d repositories with notes, want Alice's alone", len(listing.Repos))
	}
	must(bob.write("createRecord", "b", nil))
	first := relay().RepoCommit
	if first.Ops[0].Cid.String() != <-won || relay().RepoCommit.Repo != bob.DID {
		t.Error("the relay does not carry both commits, in order and from now on")
	}
	if bobs().RepoCommit.Repo != bob.DID {
		t.Error("a PDS carries another's commit")
	}
	if resumed := subscribe(t, m, localmarket.Relay, fmt.Sprint("?cursor=", first.Seq))(); resumed.RepoCommit.Repo != bob.DID {
		t.Error("a cursor does not resume after its event")
	}
	if event := subscribe(t, m, localmarket.Relay, "?cursor=999")(); event.Error == nil || event.Error.Error != "FutureCursor" {
		t.Errorf("a cursor from the future gets %+v", event)
	}

	must(options.DB.Exec(t.Context(), `UPDATE events SET at = now() - interval '4 days' WHERE seq <= $1`, first.Seq))
	must(bob.write("createRecord", "c", nil))
	late := subscribe(t, m, localmarket.Relay, "?cursor=1")
	if event := late(); event.RepoInfo == nil || event.RepoInfo.Name != "OutdatedCursor" || late().RepoCommit.Seq != first.Seq+1 {
		t.Errorf("a cursor from before the oldest event gets %+v", event)
	}
}

func TestFailedWriteLeavesNoTrace(t *testing.T) {
	t.Parallel()
	options := markettest.Options(t)
	m := markettest.Start(t, options)
	u, next := login(t, m, localmarket.Alice, "a"), subscribe(t, m, localmarket.Relay, "")
	must(options.DB.Exec(t.Context(), `ALTER TABLE events ADD CONSTRAINT fault CHECK (false) NOT VALID`))
	if _, err := u.write("createRecord", "k", nil); name(err) != "InternalServerError" {
		t.Fatalf("a write that cannot be stored gives %v", err)
	}
	must(options.DB.Exec(t.Context(), `ALTER TABLE events DROP CONSTRAINT fault`))
	must(u.write("createRecord", "k", nil))
	must(repo.VerifyCommitMessage(t.Context(), next().RepoCommit))
}
