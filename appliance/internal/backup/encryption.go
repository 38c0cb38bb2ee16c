package backup

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"

	"filippo.io/age"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/berth/berth/internal/bounded"
)

const ageMagic = "age-encryption.org/"

// Recipients parses age public keys. Its error quotes none, since a secret key may be among them by mistake.
func Recipients(keys []string) ([]age.Recipient, error) {
	var all []age.Recipient
	for i, key := range keys {
		parsed, err := age.ParseRecipients(strings.NewReader(strings.TrimSpace(key)))
		if err != nil {
			return nil, fmt.Errorf("recipient %d is not an age public key: give the one that starts with age1, as `age-keygen` prints it", i+1)
		}
		all = append(all, parsed...)
	}
	return all, nil
}

// ReadRecipients reads a file of age public keys.
func ReadRecipients(path string) ([]age.Recipient, error) {
	return readKeys(path, age.ParseRecipients, "a list of age public keys, each on a line that starts with age1")
}

// ReadIdentities reads a file of age secret keys.
func ReadIdentities(path string) ([]age.Identity, error) {
	return readKeys(path, age.ParseIdentities, "a file of age secret keys: give what `age-keygen` wrote, with a line that starts with AGE-SECRET-KEY-")
}

// readKeys says what the file should be in place of the parser's error, which may quote a secret key.
func readKeys[Key any](path string, parse func(io.Reader) ([]Key, error), expected string) ([]Key, error) {
	text, err := ReadKeyFile(path)
	if err != nil {
		return nil, err
	}
	keys, err := parse(strings.NewReader(text))
	if err != nil {
		return nil, fmt.Errorf("%s is not %s", path, expected)
	}
	return keys, nil
}

// ReadKeyFile returns a small text file without what editors add: a byte order mark, and space around its lines.
func ReadKeyFile(path string) (string, error) {
	text, err := bounded.File(path)
	if err == nil {
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	if err != nil {
		return "", err
	}
	var trimmed strings.Builder
	for line := range strings.Lines(string(text)) {
		trimmed.WriteString(strings.TrimSpace(line) + "\n")
	}
	return trimmed.String(), nil
}

// Encrypt returns a function that writes what write does, encrypted if there are recipients.
func Encrypt(recipients []age.Recipient, write func(io.Writer) error) func(io.Writer) error {
	if len(recipients) == 0 {
		return write
	}
	return func(to io.Writer) error {
		sealed, err := age.Encrypt(to, recipients...)
		if err != nil {
			return fmt.Errorf("encrypt the backup: %w", err)
		}
		if err := write(sealed); err != nil {
			return err
		}
		return sealed.Close()
	}
}

func encrypted(from *bufio.Reader) bool {
	head, _ := from.Peek(len(ageMagic)) // a failure comes again with the next read
	return string(head) == ageMagic
}

// Decrypt returns the backup in a file that may be encrypted. It refuses at once what does not begin like one.
// With identities, a file that is not encrypted is taken too.
func Decrypt(file io.Reader, identities []age.Identity) (io.Reader, error) {
	from := bufio.NewReader(file)
	if encrypted(from) && len(identities) > 0 {
		opened, err := age.Decrypt(from, identities...)
		if errors.As(err, new(*age.NoIdentityMatchError)) {
			return nil, fmt.Errorf("%w: it is encrypted to another key; pass --identity with the key of one of its recipients", ErrInvalid)
		} else if err != nil {
			return nil, fmt.Errorf("%w (%w)", errDamaged, err)
		}
		from = bufio.NewReader(decrypted{opened})
	}
	_, err := formatOf(from)
	return from, err
}

// decrypted puts age's failures into this package's words.
type decrypted struct{ from io.Reader }

func (d decrypted) Read(into []byte) (int, error) {
	n, err := d.from.Read(into)
	if err != nil && !errors.Is(err, io.EOF) {
		// Wrapped, an early end inside the cause would pass for the file's own.
		err = fmt.Errorf("%w (%s)", errDamaged, err.Error())
	}
	return n, err
}
