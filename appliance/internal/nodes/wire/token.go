package wire

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/berth/berth/components/link"
)

const tokenPrefix = "berthjoin1."

// MaxLine bounds the text that ParseToken is given.
const MaxLine = 8 << 10

// Token lets one machine find a cluster and join it.
type Token struct {
	Secret [16]byte
	Ticket link.Ticket
}

// NewToken returns a token with a new secret.
func NewToken(ticket link.Ticket) Token {
	token := Token{Ticket: ticket}
	rand.Read(token.Secret[:])
	return token
}

// Text returns the token as one word.
func (t Token) Text() string {
	return tokenPrefix + hex.EncodeToString(t.Secret[:]) + "." + t.Ticket.String()
}

// ParseToken finds a token in a line, with whatever stands around it. Its errors never quote the line.
func ParseToken(line string) (token Token, err error) {
	_, rest, found := strings.Cut(strings.ToLower(line), tokenPrefix)
	if !found {
		return token, errors.New("there is no join token here: `berth node token CLUSTER` prints one, which starts with " + tokenPrefix)
	}
	if end := strings.IndexFunc(rest, func(r rune) bool { return r != '.' && (r < '0' || r > '9') && (r < 'a' || r > 'z') }); end >= 0 {
		rest = rest[:end]
	}
	digits, ticket, _ := strings.Cut(rest, ".")
	secret, err := hex.DecodeString(digits)
	if err != nil || len(secret) != len(token.Secret) {
		return token, errors.New("the join token is cut short or damaged: copy all of it")
	}
	copy(token.Secret[:], secret)
	if token.Ticket, err = link.ParseTicket(ticket); err != nil {
		return Token{}, fmt.Errorf("read the join token: %w", err)
	}
	return token, nil
}
