package clock

import (
	"bytes"
	"fmt"
	"time"
)

const longestRatePause = 8 * time.Hour

// refusals are the kiss-of-death answers that RFC 5905, section 7.4, tells a client to obey. They are kept by address,
// since a pool's name stands for many servers.
type refusals map[string]refusal

type refusal struct {
	code string
	at   time.Time
	// pause is zero for a server that is not to be asked again.
	pause time.Duration
}

// note keeps a kiss code if it is a refusal.
func (r refusals) note(address, code string, now time.Time) {
	switch code {
	case "DENY", "RSTR":
		r[address] = refusal{code: code}
	case "RATE":
		r[address] = refusal{code, now, min(2*max(r[address].pause, pollInterval), longestRatePause)}
	}
}

// check returns an error if a server may not be asked now.
func (r refusals) check(address string, now time.Time) error {
	switch last, refused := r[address]; {
	case refused && last.pause == 0:
		return fmt.Errorf("it refuses this machine (%s): name another under ntp", last.code)
	case refused && now.Sub(last.at) < last.pause:
		return fmt.Errorf("it is rate limiting this machine (%s), and will not be queried for %v", last.code, last.pause)
	}
	return nil
}

// A kissReader is an ntp.Extension that takes the kiss code from the packet. The library drops an answer without
// timestamps before it looks for one, and a kiss-of-death need not have them.
type kissReader struct {
	// sent is the question's transmit timestamp. An answer that does not repeat it is forged.
	sent []byte
	code string
}

func (k *kissReader) ProcessQuery(question *bytes.Buffer) error {
	k.sent = bytes.Clone(question.Bytes()[40:48])
	return nil
}

func (k *kissReader) ProcessResponse(answer []byte) error {
	if len(answer) < 48 {
		return nil
	}
	if stratum, reference, origin := answer[1], answer[12:16], answer[24:32]; stratum == 0 && bytes.Equal(origin, k.sent) {
		k.code = string(reference)
	}
	return nil
}
