package duplex

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"
)

// end is one end of a connection in memory that can be half closed. Under synctest, a copy that never ends fails the test.
type end struct {
	*io.PipeReader
	*io.PipeWriter
}

func (e end) CloseWrite() error { return e.PipeWriter.Close() }
func (e end) Close() error      { return errors.Join(e.PipeReader.Close(), e.PipeWriter.Close()) }

func connection() (a, b end) {
	a.PipeReader, b.PipeWriter = io.Pipe()
	b.PipeReader, a.PipeWriter = io.Pipe()
	return a, b
}

// answerAtEOF answers only when the whole question has arrived, which takes a half-close.
func answerAtEOF(server end) {
	question, _ := io.ReadAll(server)
	_, _ = server.Write(append([]byte("got "), question...))
	_ = server.Close()
}

func TestJoinPassesOnAHalfCloseFromEitherSide(t *testing.T) {
	for _, swapped := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			client, a := connection()
			server, b := connection()
			if swapped {
				a, b = b, a
			}
			go Join(a, b)
			go answerAtEOF(server)
			_, _ = io.WriteString(client, "hello")
			_ = client.CloseWrite()
			if answer, err := io.ReadAll(client); string(answer) != "got hello" || err != nil {
				t.Errorf("got %q and %v", answer, err)
			}
		})
	}
}

func TestPourPassesOnEveryByteWhileItsBufferGrows(t *testing.T) {
	sent := make([]byte, 1<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	var got bytes.Buffer
	// The last bytes come together with the end.
	if err := pour(&got, iotest.DataErrReader(bytes.NewReader(sent[:100]))); err != nil {
		t.Fatal(err)
	}
	if err := pour(&got, bytes.NewReader(sent[100:])); err != nil || !bytes.Equal(got.Bytes(), sent) {
		t.Errorf("%d of %d bytes arrived, or others than were sent: %v", got.Len(), len(sent), err)
	}
}

func TestJoinClosesBothWhenOneDirectionFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, a := connection()
		server, b := connection()
		_ = client.PipeWriter.CloseWithError(errors.New("reset"))
		Join(a, b)
		for _, peer := range []end{client, server} {
			if _, err := peer.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
				t.Errorf("a peer reads %v, want EOF", err)
			}
		}
	})
}

func TestJoinClosesAStreamThatCannotBeHalfClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, a := connection()
		server, b := net.Pipe()
		_ = client.CloseWrite()
		Join(a, b)
		if _, err := server.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("the server reads %v, want EOF", err)
		}
	})
}

func TestRelayDeliversTheAnswerAfterTheInputHasEndedOrFailed(t *testing.T) {
	for _, last := range []error{io.EOF, errors.New("reset")} {
		synctest.Test(t, func(t *testing.T) {
			server, conn := connection()
			go answerAtEOF(server)
			var answer strings.Builder
			Relay(conn, io.MultiReader(strings.NewReader("hello"), iotest.ErrReader(last)), &answer)
			if answer.String() != "got hello" {
				t.Errorf("after %v the answer is %q", last, answer.String())
			}
		})
	}
}

func TestRelayDoesNotWaitForASilentClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, client := connection()
		defer client.Close()
		server, conn := connection()
		go func() {
			_, _ = io.WriteString(server, "bye")
			_ = server.Close()
		}()
		var answer strings.Builder
		Relay(conn, client, &answer)
		if answer.String() != "bye" {
			t.Errorf("the answer is %q", answer.String())
		}
	})
}

func TestJoinLetsAServerFinishThatTakesNoMorePings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, a := connection()
		server, b := connection()
		wrapped := LetFinish(b)
		go Join(a, wrapped)
		_ = server.PipeReader.Close()
		go func() {
			_, _ = io.WriteString(server, "the answer")
			_ = server.PipeWriter.CloseWithError(syscall.ECONNRESET)
		}()
		for range 2 {
			_, _ = io.WriteString(client, "ping")
			synctest.Wait()
		}
		if answer, err := io.ReadAll(client); string(answer) != "the answer" || err != nil {
			t.Errorf("got %q and %v", answer, err)
		}
		_ = client.Close()
		synctest.Wait()
		if _, err := io.WriteString(wrapped, "ping"); err == nil {
			t.Error("a closed stream takes more")
		}
	})
}
